# Each target sets up its own virtual environment. ARGS is passed on, as in: make demo ARGS="--data.path book.txt"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo install test test-quick test-public test-gpu simulated-gpu lint bench

demo: $(VENV)/.installed-cli
	$(BIN)/python -m examples.train fit --config configs/demo.yaml $(ARGS)

install: $(VENV)/.installed-dev

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -ra $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --quick -x tests/engine tests/integration/test_training.py tests/internal/integration/test_training.py -k 'not scale.py and not any_model.py' $(ARGS)

# The tests that use public names only.
test-public: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -ra --ignore tests/engine --ignore tests/internal $(ARGS)

# On real GPUs where there are any, and otherwise on simulated ones.
test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -ra -k 'gpu or nccl' $(ARGS)

# Compiles the simulated GPU, as the first test that needs it would. ARGS is a command to run on it.
simulated-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m tests.support.gpu $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

# pip and not python marks a finished environment: a failed `venv` leaves python behind.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. dev includes cli.
$(VENV)/.installed-cli $(VENV)/.installed-dev: $(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -c constraints.txt -e ".[$*]"
	touch $(VENV)/.installed-cli $@
