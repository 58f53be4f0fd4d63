# From the repository's root:
#   docker build -f deploy/Dockerfile -t sglang-mla-eviction:0.3.0 .
FROM lmsysorg/sglang:v1.0.1
COPY setup.py pyproject.toml LICENSE /tmp/source/
COPY python /tmp/source/python
RUN python3 -m pip install --no-cache-dir --break-system-packages /tmp/source \
    && rm -r /tmp/source \
    && sglang-mla-eviction --version
