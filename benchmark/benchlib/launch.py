"""`sglang.launch_server`, after the modules of $SERVER_HOOKS have registered hooks.

SGLang spawns its other processes, so each of them runs these imports too."""

import importlib
import os
import runpy

for module in os.environ["SERVER_HOOKS"].split():
    importlib.import_module(module)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
