"""Request traces: the recording format, and a reader for each form. No SGLang."""
