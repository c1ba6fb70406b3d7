PYTHON ?= python3
BIN := .venv/bin

.PHONY: install sweep test test-fast lint gpu lock

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

sweep: install
	$(BIN)/capsnet sweep quickstart --register digits

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --durations 25

test-fast: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, so it needs no network. Uses PYTHON= if given, else .venv if it exists.
gpu: PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
gpu:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# torch pins its own CUDA packages, which differ between platforms.
lock:
	$(BIN)/pip freeze --exclude-editable | grep -viE '^(nvidia-(cu|n)|cuda-|triton)' > constraints.txt
