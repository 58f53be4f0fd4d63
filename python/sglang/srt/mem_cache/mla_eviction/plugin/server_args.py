"""SGLang's arguments with our two fields."""

import setproctitle

from sglang.srt.arg_groups.arg_utils import NS, A
from sglang.srt.server_args import ServerArgs

from .. import api
from .compatibility import check_seams, check_sglang_version, is_built_in
from .hooks import install_hooks
from .storage_hook import set_extra_exit_time


class MLAServerArgs(ServerArgs):
    """Pass one as `Engine(server_args=...)`. The other launch routes build it."""

    enable_mla_aware_eviction: A[bool, NS("memory")] = False
    mla_eviction_config: A[str | dict | None, NS("memory")] = None

    def resolve_once(self) -> None:
        # Every process resolves its arguments before it uses them, so this also
        # reaches schedulers that never load plugins, as Ray's don't.
        if not self.enable_mla_aware_eviction or is_built_in():
            return super().resolve_once()
        check_sglang_version()
        # First, so that SGLang does not ask for changes to a flag that has to go.
        api.check_args(self)
        super().resolve_once()
        api.resolve_load_balance_method(self)
        # The detokenizer runs none of our hooks, whose imports would cost it 120 MB.
        # SGLang has named the process by now, but has not recorded its role.
        if setproctitle.getproctitle() != "sglang::detokenizer":
            check_seams()
            install_hooks()
            set_extra_exit_time(api.extra_exit_time_s(self))
