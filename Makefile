PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint wheels gpu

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
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal

# What a machine with torch, transformers and accelerate usually still lacks. Fetch these where there is a network.
WHEELS := diffusers simple-parsing docstring-parser importlib-metadata lazy-importer torch-fidelity

wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest wheels $(WHEELS)

# The tests and benchmarks that need a GPU, in the Python that is already there; see docs/gpu.md.
gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/runs/site:$(PYTHONPATH)
gpu:
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target runs/site wheels/*.whl)
	$(PYTHON) benchmarks/gpu.py $(if $(PARTS),--parts $(PARTS)) $(if $(DATA),--data $(DATA)) \
		$(if $(ARTICLE),--article $(ARTICLE)) $(if $(OUTPUT),--output_dir $(OUTPUT))
