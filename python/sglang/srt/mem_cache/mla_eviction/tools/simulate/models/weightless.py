"""The model that the Scheduler loads. `SimulatedModel` answers in its place."""

from typing import NoReturn

import torch


class DeepseekV3ForCausalLM(torch.nn.Module):
    def __init__(self, config: object, **_: object):
        super().__init__()
        self.config = config

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: object
    ) -> NoReturn:
        raise AssertionError("A simulated server runs no model.")


class KimiLinearForCausalLM(DeepseekV3ForCausalLM):
    pass


class DeepseekV4ForCausalLM(DeepseekV3ForCausalLM):
    pass


EntryClass = [DeepseekV3ForCausalLM, KimiLinearForCausalLM, DeepseekV4ForCausalLM]
