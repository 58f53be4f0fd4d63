"""Hooks that run more tensor-parallel ranks than the $DEVICE_COUNT devices.

NCCL refuses two ranks on one GPU, so collectives go through the CPU. That is slow, and
CUDA graphs cannot capture it. HiCache's copies are not affected."""

import os

import torch.distributed as dist

from sglang.srt.plugins.hook_registry import HookType, plugin_hook

_DISTRIBUTED = "sglang.srt.distributed"
_GROUP = f"{_DISTRIBUTED}.parallel_state.GroupCoordinator"
_MULTIMEM = f"{_DISTRIBUTED}.device_communicators.triton_symm_mem_ag"


@plugin_hook("sglang.srt.weight_cache.protocol.compute_local_gpu_id", HookType.AFTER)
def _wrap_around(gpu_id, *_, **__):
    return gpu_id % int(os.environ["DEVICE_COUNT"])


@plugin_hook(
    f"{_DISTRIBUTED}.parallel_state.get_default_distributed_backend", HookType.REPLACE
)
def _use_gloo(device):
    return "gloo"


@plugin_hook(f"{_GROUP}.__init__", HookType.BEFORE)
def _leave_out_pynccl(*args, **kwargs):
    return args, kwargs | {"use_pynccl": False}


@plugin_hook(f"{_MULTIMEM}.MultimemAllGatherer._create_state", HookType.REPLACE)
def _leave_out_multicast(gatherer, **_):
    return None


@plugin_hook(f"{_DISTRIBUTED}.utils.all_gather_single", HookType.REPLACE)
def _all_gather(output, tensor, group=None):
    output.copy_(_gather(tensor, group).view(output.shape))


@plugin_hook(f"{_GROUP}.all_reduce", HookType.REPLACE)
def _all_reduce(group, tensor):
    """Adds in rank order. Gloo's own order depends on the tensor's size, so with over
    two ranks a request's output would depend on its batch."""
    if group.world_size == 1:
        return tensor
    parts = _gather(tensor, group.device_group).to(tensor.device).float()
    return tensor.copy_(sum(parts.unbind()))


def _gather(tensor, group):
    """Stacks the ranks' tensors, on the CPU."""
    own = tensor.cpu().contiguous()
    stacked = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(stacked), own, group=group)
    return stacked
