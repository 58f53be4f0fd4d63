"""The model that the Scheduler loads. `Passes` answers in its place."""

from typing import Any

import torch


class DeepseekV3ForCausalLM(torch.nn.Module):
    def __init__(self, config: Any, **_: Any):
        super().__init__()
        self.config = config

    def forward(self, input_ids: Any, positions: Any, forward_batch: Any) -> Any:
        raise AssertionError("A simulated server runs no model.")


class KimiLinearForCausalLM(DeepseekV3ForCausalLM):
    pass


class DeepseekV4ForCausalLM(DeepseekV3ForCausalLM):
    pass


EntryClass = [DeepseekV3ForCausalLM, KimiLinearForCausalLM, DeepseekV4ForCausalLM]
