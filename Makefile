# Each target sets up what it needs in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Names the benchmarks to run, as in `make bench BENCH=flow`.
BENCH ?= jobs
FUZZ_SECONDS ?= 30
# What pip installs before the `dev` extra, whose `trl` would otherwise pull the newest CUDA build, of several GB.
# On Linux, add the `--index-url` of PyTorch's CPU builds, unless your pip already finds one.
TORCH ?= torch==2.13.0

.PHONY: demo test test-all lint bench fuzz docs pictures

demo: $(VENV)/.local
	$(BIN)/streamflow generate examples/prompts.jsonl -o build/demo.jsonl --overwrite \
		--model local:HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 200 --param temperature=0
	$(BIN)/streamflow inspect build/demo.jsonl --row 0

test: $(VENV)/.test
	$(BIN)/pytest -q -n 3

# The tests that need outside programs, large extras or a long time. `.ci/run` shows how to install the programs.
test-all: $(VENV)/.dev
	$(BIN)/pytest -q -m full

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	status=0; for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

fuzz: $(VENV)/.fuzz
	for file in $(filter-out fuzz/harness.py,$(wildcard fuzz/*.py)); do \
		$(BIN)/python -m fuzz.$$(basename $$file .py) -max_total_time=$(FUZZ_SECONDS) || exit; done

docs: $(VENV)/.test
	$(BIN)/python -m tests.docs.keywords
	$(BIN)/python -m tests.docs.reference

# Needs Chromium on PATH.
pictures: $(VENV)/.dev
	$(BIN)/python -m tests.docs.pictures

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH)
	touch $@

$(VENV)/.dev: | $(VENV)/.torch

$(VENV)/.local $(VENV)/.test $(VENV)/.dev $(VENV)/.fuzz: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
