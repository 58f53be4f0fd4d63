"""The rule for whether a prompt is the next turn of an earlier one.

A next turn repeats the earlier prompt, except possibly for the end of that prompt: a
chat template may rewrite the last tokens, or a client may drop the model's reasoning.
"""

from __future__ import annotations

_CHANGED_SHARE = 0.125


def is_next_turn(
    repeated_tokens: int, earlier_tokens: int, tolerance_tokens: float | None = None
) -> bool:
    """Whether a prompt that repeats the first `repeated_tokens` of an earlier one
    continues it. By default the earlier prompt's last eighth may differ."""
    if tolerance_tokens is None:
        tolerance_tokens = _CHANGED_SHARE * earlier_tokens
    return earlier_tokens - repeated_tokens <= tolerance_tokens
