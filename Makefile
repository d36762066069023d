PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

train: .venv/installed
	$(BIN)/accelerate launch train_accelerate.py --max_train_minutes 2 --output_dir runs/digits

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q --numprocesses 2
