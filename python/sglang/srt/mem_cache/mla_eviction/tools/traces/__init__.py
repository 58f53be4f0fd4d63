"""Request traces: a reader for each form, and their tokens. Start at `forms`."""
