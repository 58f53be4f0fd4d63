"""The classes of prompt length that savings are shown by."""

import bisect

# A class holds the prompts below its limit, in tokens, and the last one all the rest.
_LIMITS_TOKENS = (1_000, 4_000, 16_000, 64_000)
LENGTH_CLASSES = ("0-1k", "1k-4k", "4k-16k", "16k-64k", "64k+")


def length_class(prompt_tokens: int) -> str:
    return LENGTH_CLASSES[bisect.bisect(_LIMITS_TOKENS, prompt_tokens)]
