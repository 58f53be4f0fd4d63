"""Runs a simulated Scheduler with EAGLE's bookkeeping, and a stand-in for the draft.

Each pass writes into the KV pool a digest of the tokens that a slot stands for, and
checks the slots that it attends to. So a wrong hit fails as it would with a model.
"""

import random

import numpy as np
import torch

from sglang.srt.arg_groups import speculative_hook
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers import overlap_utils
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.pool_host import mla
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.eagle_info import EagleDraftInput
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang_mla_eviction.tools.simulate import rank, scheduler
from sglang_mla_eviction.tools.simulate.hardware import Work
from sglang_mla_eviction.tools.simulate.model import SimulatedModel

DRAFT_TOKENS = 4
EAGLE = (
    *("--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"),
    *("--speculative-num-steps", "3", "--speculative-num-draft-tokens", "4"),
)


def install(overlap):
    """For the rest of this process, before it builds its Scheduler."""
    dropped = "--disable-overlap-schedule" if overlap else None
    kept = (flag for flag in scheduler._FIXED_FLAGS if flag != dropped)
    scheduler._FIXED_FLAGS = (*kept, *EAGLE)
    speculative_hook._check_oot_speculative_algorithm = lambda *_, **__: None
    speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None
    SpeculativeAlgorithm.create_worker = lambda *_: NoDraft
    allocation.assign_req_to_token_pool_func = assign_rows
    overlap_utils.gather_spec_extras = lambda rows, *all_of: [x[rows] for x in all_of]
    rank.SimulatedModel = SpeculativeModel


class NoDraft(BaseSpecWorker):
    _draft_worker = None

    def __init__(self, target_worker, **_):
        super().__init__()
        self._target_worker = target_worker


def assign_rows(rows, table, starts, ends, slots, _):
    pieces = slots.split((ends - starts).tolist())
    for row, start, piece in zip(rows, starts, pieces, strict=True):
        table[row, start : start + len(piece)] = piece


def copy_rows(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


class SpeculativeModel(SimulatedModel):
    def __init__(self, scheduler, answers, *more):
        super().__init__(scheduler, answers, *more)
        mla.transfer_kv_direct = copy_rows
        pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
        self._contents = pool.kv_buffer[0].view(torch.int64).numpy().ravel()
        self._table = scheduler.req_to_token_pool.req_to_token.numpy()
        self._draw = random.Random(0)

    def _forward(self, batch, on_publish=lambda _: None, **_):
        lengths, is_decode = batch.seq_lens.tolist(), batch.forward_mode.is_decode()
        if is_decode:
            self._step(Work((), lengths))
            accepted = [self._draw.randint(1, DRAFT_TOKENS) for _ in lengths]
            starts, ends = lengths, np.add(lengths, accepted).tolist()
        else:
            self._prefill(batch)
            starts, ends = batch.prefix_lens, lengths
        spans = zip(batch.reqs, starts, ends, strict=True)
        texts = [self._attend(*span, is_decode) for span in spans]
        on_publish(new_lengths := torch.tensor(ends))
        last = torch.tensor([text[end] for text, end in zip(texts, ends, strict=True)])
        result = GenerationBatchResult(
            logits_output=LogitsProcessorOutput(next_token_logits=None),
            next_token_ids=last,
            new_seq_lens=new_lengths,
            next_draft_input=EagleDraftInput(
                bonus_tokens=last,
                topk_p=torch.ones(len(last), 1),
                topk_index=last[:, None],
                hidden_states=torch.zeros(len(last), 2, dtype=torch.bfloat16),
            ),
        )
        if is_decode:
            drafts = zip(texts, starts, strict=True)
            tokens = [text[at + 1 : at + 1 + DRAFT_TOKENS] for text, at in drafts]
            result.next_token_ids = torch.tensor(np.concatenate(tokens))
            result.accept_lens = torch.tensor(accepted, dtype=torch.int32)
            result.speculative_num_draft_tokens = DRAFT_TOKENS
        return result

    def _attend(self, req, start, end, has_drafts):
        """Returns the request's whole text. With overlap, a pass may follow its end."""
        answer = self._answers.get(req.rid, ())
        text = np.concatenate([req.origin_input_ids, answer, [0] * 4 * DRAFT_TOKENS])
        text = text.astype(np.int64)
        digests = np.cumsum(text * np.arange(1, len(text) + 1))
        slots = self._table[req.kv.req_pool_idx]
        assert np.array_equal(self._contents[slots[:start]], digests[:start]), req.rid
        if has_drafts:
            self._contents[slots[end : start + DRAFT_TOKENS]] = -1
        self._contents[slots[start:end]] = digests[start:end]
        return text
