"""SGLang's arguments with our two fields."""

import setproctitle

from sglang.srt.arg_groups.arg_utils import NS, A
from sglang.srt.server_args import ServerArgs

from .. import api
from .compatibility import check_seams, check_sglang_version, is_built_in
from .hooks import install_hooks
from .storage_hook import set_extra_exit_time


class MLAServerArgs(ServerArgs):
    """Pass an instance as `Engine(server_args=...)`. The other ways of launching SGLang
    build the instance automatically."""

    enable_mla_aware_eviction: A[bool, NS("memory")] = False
    mla_eviction_config: A[str | dict | None, NS("memory")] = None

    def resolve_once(self) -> None:
        # Every process resolves its arguments before it uses them, so hooks installed
        # here also reach schedulers that never load plugins, such as Ray's.
        if not self.enable_mla_aware_eviction or is_built_in():
            return super().resolve_once()
        check_sglang_version()
        # Check first, so that SGLang does not ask the user to fix a flag that we would
        # then reject.
        api.check_args(self)
        super().resolve_once()
        api.resolve_load_balance_method(self)
        # Skip the detokenizer, which runs none of our hooks and would spend 120 MB on
        # their imports. Detect it by process title, since SGLang has not yet recorded
        # the process's role.
        if setproctitle.getproctitle() != "sglang::detokenizer":
            check_seams()
            install_hooks()
            set_extra_exit_time(api.extra_exit_time_s(self))
