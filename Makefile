PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed module takes minutes. Python caches the few that are used.
INSTALL := $(BIN)/python -m pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test

demo: .venv/core
	$(BIN)/python examples/demo.py

test: .venv/test
	tools/install_system_packages.sh
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/test: .venv/core
	$(INSTALL) torch==2.13.0 -e ".[test]"
	touch $@
