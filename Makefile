PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Each worker runs one engine's threads on one core, and needs about 4 GB of memory.
WORKERS ?= 2
# Which tests `make test` runs, by their marks. Empty is all of them.
MARKS ?= not (distributed or extended or install)
# Each worker takes neighbouring tests, which share their engines, until it has to help another.
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-fast test-distributed test-extended test-install lint gpu-check

install: $(INSTALLED)

# uv resolves vLLM's dependencies in seconds. Without bytecode, each import of vLLM takes a minute.
$(INSTALLED): pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	test -x $(BIN)/uv || { $(BIN)/python -m ensurepip && $(BIN)/python -m pip install --quiet uv; }
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/vllm-ddtree demo

test: install
	$(PYTEST) -m '$(MARKS)'

test-fast: install
	$(PYTEST) -m 'not (slow or distributed or extended or install)'

test-distributed: install
	$(PYTEST) -m distributed

test-extended: install
	$(PYTEST) -m 'extended and not distributed'

test-install: install
	$(PYTEST) -m install

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing: the kernel half needs only torch and Triton, in whichever Python has them.
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check
