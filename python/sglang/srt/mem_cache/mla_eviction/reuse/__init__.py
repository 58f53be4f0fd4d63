"""Which request last used each prefix, for eviction, admission and the metrics."""
