"""The eviction policy. It imports neither SGLang nor torch."""
