"""Stands in for NIXL: a prefill server leaves each request's KV in a file, from which a
decode server can take it later. The rest of both servers is SGLang's own."""

import ctypes
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

from sglang.srt.disaggregation import nixl
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.fake import FakeKVManager, FakeKVReceiver, FakeKVSender

FOLDER = Path(os.environ["TRANSFER_DIR"])


def places(args, kind, index):
    """The address and size of item `index` in each "kv" or "aux" buffer."""
    starts, sizes = (getattr(args, f"{kind}_{x}") for x in ("data_ptrs", "item_lens"))
    return [
        (at + int(index) * size, size) for at, size in zip(starts, sizes, strict=True)
    ]


def read(*item):
    return [ctypes.string_at(*place) for place in places(*item)]


def write(values, *item):
    for (address, size), value in zip(places(*item), values, strict=True):
        ctypes.memmove(address, value, size)


class Manager(FakeKVManager):
    deferred_bootstrap = None
    prefill_info_table = {}

    def try_ensure_parallel_info(self, address):
        self.prefill_info_table[address] = SimpleNamespace(dp_size=1)
        return True


class Sender(FakeKVSender):
    def init(self, num_kv_indices, aux_index=None):
        super().init(num_kv_indices, aux_index)
        self.expected, self.aux_index, self.pages = num_kv_indices, aux_index, []

    def send(self, kv_indices, *args, **kwargs):
        buffers = self.kv_mgr.kv_args
        self.pages += [read(buffers, "kv", page) for page in kv_indices]
        if len(self.pages) == self.expected:
            state = self.pages, read(buffers, "aux", self.aux_index)
            (FOLDER / str(self.bootstrap_room)).write_bytes(pickle.dumps(state))
            self.conclude_state = KVPoll.Success


class Receiver(FakeKVReceiver):
    def __init__(self, mgr, bootstrap_addr, bootstrap_room=None):
        super().__init__(mgr, bootstrap_addr, bootstrap_room)
        self.path = FOLDER / str(bootstrap_room)

    def send_metadata(self, kv_indices, aux_index=None, *args, **kwargs):
        pages, aux = pickle.loads(self.path.read_bytes())
        # Only the pages that the decode server's own cache lacks.
        for page, values in zip(reversed(kv_indices), reversed(pages), strict=False):
            write(values, self.kv_mgr.kv_args, "kv", page)
        write(aux, self.kv_mgr.kv_args, "aux", aux_index)
        super().send_metadata(kv_indices, aux_index)


nixl.NixlKVManager, nixl.NixlKVSender, nixl.NixlKVReceiver = Manager, Sender, Receiver
