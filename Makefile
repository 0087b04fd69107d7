PYTHON ?= python3
BIN := .venv/bin
# Compiling every installed module takes minutes. Python caches the few that are used.
INSTALL := $(BIN)/python -m pip install -q --no-compile
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs lint test test-all test-slow test-plain-path test-versions
.NOTPARALLEL:

demo: .venv/core
	$(BIN)/python examples/demo.py

# Open build/site/index.html to read it. Its search needs a server: python -m http.server -d build/site
docs: .venvs/docs/installed
	.venvs/docs/bin/mkdocs build --strict

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	tools/install_system_packages.sh
	$(PYTEST) -m "not slow"

test-all: test test-slow test-plain-path

test-slow: .venv/test
	tools/install_system_packages.sh
	$(PYTEST) -m slow

test-plain-path: .venv/test
	NONLIN_FAST_PATH=0 $(PYTEST) -m "not slow and not fast_path" tests/core tests/pytorch

# ENVIRONMENTS may name some of: oldest newest free-threaded.
test-versions: .venv/uv
	$(BIN)/python tools/test_versions.py $(ENVIRONMENTS)

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/test: .venv/core
	$(INSTALL) torch==2.13.0 -e ".[test]"
	touch $@

# MkDocs needs neither nonlin nor its dependencies, so it has a small environment of its own.
.venvs/docs/installed: Makefile
	$(PYTHON) -m venv .venvs/docs
	.venvs/docs/bin/python -m pip install -q --no-compile "mkdocs>=1.6,<2" "mkdocs-material>=9.5,<10"
	touch $@

.venv/uv: .venv/core
	$(INSTALL) uv
	touch $@
