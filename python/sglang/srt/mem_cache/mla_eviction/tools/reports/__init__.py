"""What the commands print, as text and pictures."""

# Of every command's JSON, and of the files that `validate` saves.
JSON_VERSION = 1
