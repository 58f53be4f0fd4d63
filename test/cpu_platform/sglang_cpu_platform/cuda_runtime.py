"""CUDA's rules for pinned host memory, behind the calls that SGLang makes.

A copy must lie within one registration. A call that fails leaves its error pending, and
every launch raises it until it is cleared.
"""

import numpy as np
import torch

SUCCESS, OUT_OF_MEMORY, ALREADY_REGISTERED, NOT_REGISTERED = 0, 2, 712, 713
_MESSAGES = {
    OUT_OF_MEMORY: "out of memory",
    ALREADY_REGISTERED: "part or all of the requested memory range is already mapped",
    NOT_REGISTERED: "pointer does not correspond to a registered memory region",
}


class Runtime:
    """Stands in for `torch.cuda.cudart()`."""

    def __init__(self) -> None:
        # The size of each registration, by its address.
        self.registrations: dict[int, int] = {}
        # The most that this process may pin in all. A test may lower it.
        self.limit_bytes = float("inf")
        self._pending_error = SUCCESS

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        sizes = self.registrations
        if any(at < address + size and address < at + sizes[at] for at in sizes):
            return self._fail(ALREADY_REGISTERED)
        if sum(sizes.values()) + size > self.limit_bytes:
            return self._fail(OUT_OF_MEMORY)
        sizes[address] = size
        return SUCCESS

    def cudaHostUnregister(self, address: int) -> int:
        if self.registrations.pop(address, None) is None:
            return self._fail(NOT_REGISTERED)
        return SUCCESS

    def cudaGetErrorString(self, error: int) -> str:
        return _MESSAGES[error]

    def cudaGetLastError(self) -> int:
        error, self._pending_error = self._pending_error, SUCCESS
        return error

    def _fail(self, error: int) -> int:
        self._pending_error = error
        return error

    def check_launch(self) -> None:
        if self._pending_error:
            raise RuntimeError(f"CUDA error: {_MESSAGES[self._pending_error]}")

    def is_registered(self, address: int) -> bool:
        return any(0 <= address - at < n for at, n in self.registrations.items())

    def check_copies(self, addresses: np.ndarray, sizes: np.ndarray | int) -> None:
        """Takes the host's side of each copy."""
        self.check_launch()
        starts, lengths = np.array([(0, 0), *sorted(self.registrations.items())]).T
        ends = (starts + lengths)[np.searchsorted(starts, addresses, "right") - 1]
        if (addresses >= ends).any():
            raise RuntimeError("CUDA error: a copy touches unregistered host memory")
        if (addresses + sizes > ends).any():
            raise RuntimeError(
                "CUDA error: invalid argument (a copy leaves its registration)"
            )


runtime = Runtime()


class _MiBForGiB(int):
    def __mul__(self, bytes_per_gib: int) -> int:
        return int(self) * bytes_per_gib // 1024


def install() -> None:
    """SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB then counts MiB, so that a small pool can
    have several registrations."""
    from sglang.srt.environ import envs
    from sglang.srt.layers import ple_host_table

    torch.cuda.cudart = lambda: runtime
    # SGLang looks for this function in the CUDA libraries that are loaded.
    ple_host_table._clear_cuda_last_error = runtime.cudaGetLastError
    chunk = envs.SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB
    chunk.get = lambda: _MiBForGiB(type(chunk).get(chunk))
