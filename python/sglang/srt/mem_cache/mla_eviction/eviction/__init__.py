"""The eviction policy, whose decisions import neither SGLang nor torch."""
