"""The GPUs and the RAM of each kind of node that `--node` names."""

from typing import NamedTuple


class NodeMemory(NamedTuple):
    # The GPU's compute capability, and its memory as nvidia-smi gives it.
    capability: tuple[int, int]
    gpu_mib: int
    # The RAM that such nodes are usually sold with.
    host_ram_gb: float
    gpus: int = 8
    sockets: int = 2


NODE_MEMORY = {
    "h100": NodeMemory((9, 0), 81_559, 2100),
    "h200": NodeMemory((9, 0), 143_771, 2100),
    "b200": NodeMemory((10, 0), 183_359, 2200),
    "b300": NodeMemory((10, 3), 275_040, 3080),
    "gb300": NodeMemory((10, 3), 284_208, 960, gpus=4),
}
