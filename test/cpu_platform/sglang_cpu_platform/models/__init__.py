"""With this as SGLANG_EXTERNAL_MODEL_PACKAGE, SGLang imports its other models only if
one is asked for. That saves a server several seconds."""
