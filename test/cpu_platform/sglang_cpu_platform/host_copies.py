"""HiCache's copy kernels, by the names and arguments that SGLang calls them with.

As on a GPU, the indices are read at the call, and the data when the stream gets to it.
Where the real kernel merges neighbouring pages into one copy, so does this one.
"""

import ctypes
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

from .cuda_runtime import runtime
from .streams import submit_copy


class Rows(NamedTuple):
    """Rows `indices` of a tensor, or of the memory at an address."""

    memory: torch.Tensor | int
    indices: torch.Tensor
    # The defaults are a tensor's own.
    stride_bytes: int | None = None
    offset_bytes: int = 0

    def addresses(self) -> np.ndarray:
        start, stride = self.memory, self.stride_bytes
        if isinstance(start, torch.Tensor):
            stride = stride or start.stride(0) * start.itemsize
            start = start.data_ptr()
        rows = self.indices.numpy().astype(np.int64)
        return start + self.offset_bytes + stride * rows


def _runs(row_bytes, *addresses):
    """The first row and the bytes of each run that is contiguous on all sides."""
    is_first = np.any([np.diff(a, prepend=0) != row_bytes for a in addresses], axis=0)
    firsts = np.flatnonzero(is_first)
    return firsts, np.diff(firsts, append=len(is_first)) * row_bytes


def _copy(source, target, row_bytes=None, merges=False):
    if not len(source.indices):
        return
    row_bytes = row_bytes or source.memory[0].nbytes
    sources, targets = source.addresses(), target.addresses()
    host = sources if runtime.is_registered(sources[0]) else targets
    firsts, sizes = _runs(row_bytes, sources, targets)
    runtime.check_copies(*((host[firsts], sizes) if merges else (host, row_bytes)))
    runs = np.array([targets[firsts], sources[firsts], sizes]).T.tolist()

    def copy(keep_alive=(source, target)):
        for run in runs:
            ctypes.memmove(*run)

    submit_copy(copy)


def _in_page_blocks(host, slots, layer, page_size):
    """Where a page holds all of one layer's rows, and then the next layer's."""
    row_bytes = host[0, 0].nbytes // page_size
    offsets = slots // page_size * host.stride(0) * host.itemsize
    offsets += slots % page_size * row_bytes
    return Rows(host, offsets, 1, layer * page_size * row_bytes)


def _check_merged_pages(host, pages):
    """A staged write makes one copy of each run of neighbouring host pages."""
    addresses = Rows(host, pages).addresses()
    firsts, sizes = _runs(host[0].nbytes, addresses)
    runtime.check_copies(addresses[firsts], sizes)


# ---- The direct backend ----


def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    assert len(src_indices) % page_size == 0
    for src, dst in zip(src_layers, dst_layers, strict=True):
        _copy(Rows(src, src_indices), Rows(dst, dst_indices), merges=True)


def transfer_kv_all_layer_direct_lf_pf(
    src_ptrs, dst_ptrs, src_indices, dst_indices, page_size
):
    layers = [(dst, layer) for dst in dst_ptrs for layer in range(dst.shape[1])]
    for src, (dst, layer) in zip(src_ptrs, layers, strict=True):
        target = _in_page_blocks(dst, dst_indices, layer, page_size)
        _copy(Rows(src, src_indices), target)


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size
):
    for src, dst in zip(src_ptrs, dst_ptrs, strict=True):
        source = _in_page_blocks(src, src_indices, layer_id, page_size)
        _copy(source, Rows(dst, dst_indices), dst[0].nbytes)


# ---- The kernel backend: sgl_kernel ----


def transfer_kv_per_layer_mla(src, dst, src_indices, dst_indices, item_size):
    sides = Rows(src, src_indices, item_size), Rows(dst, dst_indices, item_size)
    _copy(*sides, item_size)


def transfer_kv_all_layer_mla(
    src_layers, dst_layers, src_indices, dst_indices, item_size, num_layers
):
    sizes = item_size, item_size, item_size
    launch_all_mla(dst_layers, dst_indices, src_layers, src_indices, *sizes)


def transfer_kv_per_layer_mla_pf_lf(
    src, dst, src_indices, dst_indices, layer_id, item_size, src_layout_dim
):
    source = Rows(src, src_indices, src_layout_dim, layer_id * item_size)
    _copy(source, Rows(dst, dst_indices, item_size), item_size)


def transfer_kv_all_layer_mla_lf_pf(
    src_layers, dst, src_indices, dst_indices, item_size, dst_layout_dim, num_layers
):
    for layer, src in enumerate(src_layers.tolist()):
        target = Rows(dst, dst_indices, dst_layout_dim, layer * item_size)
        _copy(Rows(src, src_indices, item_size), target, item_size)


transfer_kv_mamba_pf_lf = transfer_kv_per_layer_mla_pf_lf


def transfer_kv_mamba_lf_pf(src_ptrs, **others):
    transfer_kv_all_layer_mla_lf_pf(src_ptrs, **others)


# ---- The kernel backend: the modules that SGLang compiles at run time ----


def launch_one_mla(dst, dst_indices, src, src_indices):
    _copy(Rows(src, src_indices), Rows(dst, dst_indices))


def launch_one(dst_k, dst_v, dst_indices, src_k, src_v, src_indices):
    launch_one_mla(dst_k, dst_indices, src_k, src_indices)
    launch_one_mla(dst_v, dst_indices, src_v, src_indices)


def launch_all_mla(dsts, dst_indices, srcs, src_indices, src_stride, dst_stride, size):
    for src, dst in zip(srcs.tolist(), dsts.tolist(), strict=True):
        source = Rows(src, src_indices, src_stride)
        _copy(source, Rows(dst, dst_indices, dst_stride), size)


def launch_all_mla_lf_pf_staged(dst, dst_indices, staging, starts, srcs, page_size):
    pages = dst_indices[::page_size] // page_size
    _check_merged_pages(dst.unflatten(0, (-1, page_size)), pages)
    src_indices = (starts[:, None] + torch.arange(page_size)).flatten()
    sizes = dst[0, 0].nbytes, dst[0].nbytes, len(srcs)
    transfer_kv_all_layer_mla_lf_pf(srcs, dst, src_indices, dst_indices, *sizes)


def launch_all_lf_pf_staged(k, v, indices, _, __, starts, srcs_k, srcs_v, page_size):
    launch_all_mla_lf_pf_staged(k, indices, None, starts, srcs_k, page_size)
    launch_all_mla_lf_pf_staged(v, indices, None, starts, srcs_v, page_size)


def write_page_unified(srcs, _, src_pages, dst_pages, staging, dst, **shape):
    _check_merged_pages(dst, dst_pages)
    sizes = dst[0].nbytes // len(srcs), dst[0].nbytes, len(srcs)
    transfer_kv_all_layer_mla_lf_pf(srcs, dst, src_pages, dst_pages, *sizes)


def load_page_unified(dst, _, src, src_indices, dst_indices, layer, layers, __, page):
    source = _in_page_blocks(src.unflatten(1, (layers, -1)), src_indices, layer, page)
    _copy(source, Rows(dst, dst_indices), dst[0].nbytes)


def _compiled_module(element_size, **_):
    return SimpleNamespace(
        launch_one=launch_one,
        launch_one_mla=launch_one_mla,
        launch_all_mla=lambda *args: launch_all_mla(*args, element_size),
        launch_all_lf_pf_staged=launch_all_lf_pf_staged,
        launch_all_mla_lf_pf_staged=launch_all_mla_lf_pf_staged,
        launch_one_mla_page_unified=load_page_unified,
    )


def install() -> None:
    """The host pools then choose the kernels that they would on CUDA."""
    from sglang.kernels.ops.kvcache import hicache as jit
    from sglang.srt.mem_cache import memory_pool_host
    from sglang.srt.mem_cache.pool_host import base, dsa, mamba, mha, mla

    kernels = {k: v for k, v in globals().items() if k.startswith("transfer_kv_")}
    for pools in (base, dsa, mamba, memory_pool_host, mha, mla):
        vars(pools).update(kernels, _is_cuda=True)
    jit.use_hicache_tma_kernel = lambda **_: False
    jit._jit_hicache_module = jit._jit_hicache_staged_module = _compiled_module
    jit._jit_hicache_page_unified_module = _compiled_module
    jit._jit_page_unified_write_back = lambda size, **_: _compiled_module(size)
    # SGLang's function around that module insists on CUDA tensors.
    jit._transfer_hicache_all_layer_staged_page_unified = write_page_unified
