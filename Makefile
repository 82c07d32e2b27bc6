PYTHON ?= python3
BIN := .venv/bin
WINDOWS ?= build/windows
CLIENTS ?= build/clients
TENSORFLOW ?= build/tensorflow

.PHONY: demo test test-gpu test-torch test-tensorflow test-windows test-clients fuzz lint clean

demo: .venv/.runtime
	$(BIN)/python examples/demo.py

test: .venv/.development
	$(BIN)/pytest -q -n auto

# Needs no GPU: kernels are interpreted, and compiled ahead of time. Fourier transforms are too slow to interpret.
test-gpu: .venv/.gpu
	$(BIN)/pytest -q -n auto tests/targets/gpu
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --target gpu tests/frontends/onnx \
		--ignore tests/frontends/onnx/operators/test_fourier.py

test-torch: .venv/.torch
	$(BIN)/pytest -q tests/frameworks/test_torch_modules.py tests/frameworks/test_torch_backend.py

test-tensorflow: $(TENSORFLOW)/.ready
	$(TENSORFLOW)/bin/pytest -q tests/frameworks/test_tensorflow.py

# Needs Debian's wine and wine64, and micromamba. Only the set-up uses the network.
test-windows: $(WINDOWS)/.ready
	scripts/under_wine.sh $(WINDOWS) -m pytest -q tests/runtime tests/frontends/onnx/operators

# Real libraries on the ONNX Runtime adapter. Their models, 1.3 GB, go in ~/.cache/graphkiln-clients.
test-clients: $(CLIENTS)/.ready
	$(CLIENTS)/bin/pytest -q tests/clients

fuzz: .venv/.development
	$(BIN)/python -m tests.fuzz 20000
	$(BIN)/python -m tests.fuzz.files 100000

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv build/windows build/clients build/tensorflow

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.development: .venv/.runtime
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# This is the Triton that the CUDA build of this torch requires.
.venv/.gpu: .venv/.development
	$(BIN)/pip install --quiet torch==2.13.0 triton==3.7.1 --editable ".[gpu]"
	touch $@

.venv/.torch: .venv/.development
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[torch]"
	touch $@

$(TENSORFLOW)/.ready: pyproject.toml
	$(PYTHON) -m venv $(TENSORFLOW)
	$(TENSORFLOW)/bin/pip install --quiet pytest --editable ".[tensorflow]"
	touch $@

$(CLIENTS)/.ready: pyproject.toml benchmarks/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --requirement benchmarks/clients/requirements.txt --editable .
	touch $@

# pip judges markers by this system, so colorama and filelock, which only Windows needs, are named.
# micromamba leaves a `lib` beside `Lib`, which Windows cannot tell apart. graphkiln itself comes from src.
$(WINDOWS)/.ready: pyproject.toml
	rm -rf $(WINDOWS)/python
	CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes \
		--prefix $(abspath $(WINDOWS))/python --platform win-64 --channel conda-forge python=3.11
	$(PYTHON) -m pip install --quiet --no-compile --target $(WINDOWS)/python/Lib/site-packages \
		--platform win_amd64 --python-version 3.11 --only-binary :all: ".[images]" colorama filelock onnxruntime pytest
	rm -rf $(WINDOWS)/python/lib $(WINDOWS)/python/Lib/site-packages/graphkiln
	touch $@
