PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint clean

demo: .venv/.runtime
	$(BIN)/python examples/demo.py

test: .venv/.development
	$(BIN)/pytest -q -n auto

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
