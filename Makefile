PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# FBGEMM has wheels for Linux alone. On a machine with a GPU: make FBGEMM=fbgemm-cuda VENV=.venv-cuda test
FBGEMM ?= $(if $(filter Linux,$(shell uname -s)),fbgemm-cpu)
comma := ,

.PHONY: quickstart test lint bench

quickstart: $(VENV)/.installed
	$(BIN)/python examples/flights.py $(ARGS)

test: $(VENV)/.group-test
	$(BIN)/python -m pytest -q --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.group-bench
	@# Its own requirements would bring FBGEMM's CUDA wheel and an old torchmetrics.
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	$(BIN)/python benchmarks/run.py $(ARGS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable ".[examples$(if $(FBGEMM),$(comma)$(FBGEMM))]"
	@touch $@

$(VENV)/.group-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --group $*
	@touch $@
