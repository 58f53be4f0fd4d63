name: GPU

# Not on pull requests, which would run strangers' code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    # One GPU with 40 GB or more.
    runs-on: [self-hosted, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install sglang==1.0.1 pytest .
      - run: make test-gpu bench-census
      - run: sglang-mla-eviction validate --model deepseek-ai/DeepSeek-V2-Lite
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: validation
          path: mla-validation/report.json
