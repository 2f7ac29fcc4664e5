PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# These tests expect a CPU's exact arithmetic, so any GPU is hidden.
# Cached bytecode spares each process that a test starts from compiling the package.
PYTEST := CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
	--numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo docs test test-all test-slow test-gpu lint

demo: $(VENV)/.installed
	$(BIN)/labinstruct demo --out runs/demo

docs: $(VENV)/.installed
	$(BIN)/python -m docs.generate_recipes

test: lint
	$(PYTEST) -m 'not slow and not thorough'

test-all: lint
	$(PYTEST)

test-slow: $(VENV)/.installed
	$(PYTEST) --dist worksteal -m slow

test-gpu: $(VENV)/.installed
	$(BIN)/pytest tests/gpu --durations=0 -k 'not shrunk'

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[all,dev]"
	touch $@
