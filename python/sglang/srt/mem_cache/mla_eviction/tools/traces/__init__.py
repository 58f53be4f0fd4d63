"""Request traces: a reader for each format, and token generation. Start at `forms`."""
