PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu fuzz lint clean

demo: .venv/.runtime
	$(BIN)/python examples/demo.py

test: .venv/.development
	$(BIN)/pytest -q -n auto

# Needs no GPU: kernels are interpreted, and compiled ahead of time. Fourier transforms are too slow to interpret.
test-gpu: .venv/.gpu
	$(BIN)/pytest -q -n auto tests/targets/gpu
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n auto --target gpu tests/frontends/onnx \
		--ignore tests/frontends/onnx/operators/test_fourier.py

fuzz: .venv/.development
	$(BIN)/python -m tests.fuzz 20000
	$(BIN)/python -m tests.fuzz.files 100000

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.development: .venv/.runtime
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/.gpu: .venv/.development
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[gpu]"
	touch $@
