"""The prompt length classes by which the savings metrics are labelled."""

import bisect

# The exclusive upper limit of each class, in tokens. The last class has no limit.
_LIMITS_TOKENS = (1_000, 4_000, 16_000, 64_000)
LENGTH_CLASSES = ("0-1k", "1k-4k", "4k-16k", "16k-64k", "64k+")


def length_class(prompt_tokens: int) -> str:
    return LENGTH_CLASSES[bisect.bisect(_LIMITS_TOKENS, prompt_tokens)]
