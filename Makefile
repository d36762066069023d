PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint gpu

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

# On a machine with a GPU, in the Python that is already there. ARTICLE is the path of the article's script, if at hand,
# and DATA that of MNIST, in place of the bundled digits.
gpu: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
gpu:
	$(PYTHON) -m pytest -q tests/test_cuda.py
	$(PYTHON) benchmarks/speed.py --output_dir runs/gpu-$$(date +%s) --features pixels $(if $(DATA),--data $(DATA)) \
		--parts throughput sampling large $(if $(ARTICLE),article_quality) \
		--peers stock "stock, compiled" $(if $(ARTICLE),article --article $(ARTICLE))
