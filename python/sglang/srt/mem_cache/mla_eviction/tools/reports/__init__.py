"""What the commands print, as text and pictures."""

from typing import Any

# A JSON object: a report, or a reply from SGLang.
Json = dict[str, Any]

# The version of every command's JSON output, and of the files that `validate` saves.
JSON_VERSION = 1
