"""Runs `plan` and `simulate` on a launch line."""

import json
import shlex

from support.commands import command
from support.inputs import model_folder

# AgentX's recipe for GLM-5.2 on eight B300s.
RECIPE = "--node b300 --quantization modelopt_fp4 --mem-fraction-static 0.85"


def report_of(capsys, name, line, model):
    """The command's report, or the message that came with exit status 2."""
    folder = model_folder(model) if isinstance(model, dict) else model
    words = *shlex.split(line), "--json", "--model-path", folder
    status, text = command(capsys, name, *words)
    return text if status else json.loads(text)
