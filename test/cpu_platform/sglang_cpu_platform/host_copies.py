"""The copies of HiCache's `direct` backend, by the names that sgl_kernel gives them.

As there, the indices are read at the call, and the data when the stream gets to it.
"""

from .streams import submit_copy


def transfer_kv_direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    _copy(src_layers, src_indices.clone(), dst_layers, dst_indices.clone())


def transfer_kv_all_layer_direct_lf_pf(
    src_ptrs, dst_ptrs, src_indices, dst_indices, page_size
):
    (host,) = dst_ptrs
    rows = dst_indices // page_size, dst_indices % page_size
    _copy(src_ptrs, src_indices.clone(), host.unbind(1), rows)


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size
):
    (host,) = src_ptrs
    rows = src_indices // page_size, src_indices % page_size
    _copy([host[:, layer_id]], rows, dst_ptrs, dst_indices.clone())


def _copy(sources, source_rows, targets, target_rows):
    def copy():
        for source, target in zip(sources, targets, strict=True):
            target[target_rows] = source[source_rows]

    submit_copy(copy)
