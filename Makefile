PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
SOURCE := python/sglang/srt/mem_cache/mla_eviction
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps
TWO_WORKERS := --numprocesses 2 --dist loadgroup
FIND_SGLANG := import importlib.util as u, sys; \
	u.find_spec("sglang") or sys.exit("SGLang is not installed, so no server is tested.")

.PHONY: demo test test-fast test-matrix test-gpu soak bench chart hunt bench-census bench-gpu report patch lint lock

demo: $(READY)
	$(BIN)/python benchmark/demo.py $(if $(TRACE),--trace "$(TRACE)") \
		$(if $(REQUESTS),--requests $(REQUESTS)) $(if $(BLOCK_SIZE),--block-size $(BLOCK_SIZE))

test: $(READY)
	$(BIN)/python -m pytest $(TWO_WORKERS)

test-fast: $(READY)
	$(BIN)/python -m pytest $(TWO_WORKERS) -m 'not (slow or gpu or matrix or soak)'

test-matrix: $(READY)
	$(INSTALL) smg==1.13.0 kubernetes-validate==1.37.0 importlib-resources==7.1.0 \
		mooncake-transfer-engine-non-cuda==0.3.13.post1
	$(BIN)/python -m pytest -m matrix

soak: $(READY)
	PYTHONPATH=test/srt $(BIN)/python -m support.random_operations 1000000
	$(BIN)/python -m pytest -s -m soak

bench: $(READY)
	$(BIN)/python benchmark/eviction.py policies "$(TRACES)" $(if $(SUITE),--suite $(SUITE))

chart: $(READY)
	$(BIN)/python benchmark/chart.py docs/cliff.png

hunt: $(READY)
	$(BIN)/python benchmark/sweep.py eviction

patch: $(READY)
	$(BIN)/python upstream/make_patch.py

# With MODEL, on a GPU and the SGLang of $(PYTHON). Without, on the CPU.
report: $(if $(MODEL),,$(READY))
	$(if $(MODEL),$(PYTHON),$(BIN)/python) benchmark/report.py \
		$(if $(MODEL),--model "$(MODEL)") $(FLAGS)

# These use $(PYTHON) as it is. The first two need only torch, triton and pytest, and
# leave out the servers where SGLang is missing. FLAGS go to every server.
test-gpu: export SERVER_FLAGS = $(FLAGS)
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch finds no GPU"'
	$(PYTHON) -m pytest -s test/srt/census/test_census_kernel.py \
		test/srt/host_sharing/test_pinning.py
	if $(PYTHON) -c '$(FIND_SGLANG)'; then $(PYTHON) -m pytest -v -m gpu test/srt/gpu; fi

bench-census:
	$(PYTHON) benchmark/census.py

bench-gpu:
	$(PYTHON) benchmark/gpu.py $(FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCE)

# SGLang goes in without its dependencies, some of which exist only for GPUs.
$(READY): requirements/cpu.txt setup.py test/cpu_platform/pyproject.toml
	@echo "Setting up .venv (about 6 GB, and a few minutes the first time) ..."
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $$(grep '^uv==' requirements/cpu.txt)
	$(INSTALL) --compile-bytecode -r requirements/cpu.txt sglang==1.0.1
	$(INSTALL) -e . -e test/cpu_platform
	touch $@

lock: $(READY)
	$(BIN)/uv pip compile --quiet --no-header --no-annotate requirements/cpu.in \
		-o requirements/cpu.txt
