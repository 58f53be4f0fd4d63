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
    # One GPU with 48 GB or more, and 64 GB of RAM.
    runs-on: [self-hosted, gpu]
    timeout-minutes: 180
    # SGLang's own image has its GPU-only dependencies, which pip may fail to resolve.
    container:
      image: lmsysorg/sglang:v1.0.1
      options: --gpus all --shm-size 32g --ulimit memlock=-1
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m pip install --break-system-packages pytest .
      - run: make test-gpu bench-census bench-gpu
      - run: make report MODEL=deepseek-ai/DeepSeek-V2-Lite
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: |
            mla-gpu-benchmark.md
            mla-report.md
