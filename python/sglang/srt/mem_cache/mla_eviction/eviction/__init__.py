"""The eviction policy. Its decision logic imports neither SGLang nor torch."""
