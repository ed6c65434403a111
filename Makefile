PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint peers bench gpu

demo: .venv/.core
	$(BIN)/feint demo

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Other toolkits, for the benchmarks and for the tests that compare with them.
peers: .venv/.peers

bench: .venv/.peers
	$(BIN)/python -m benchmarks

gpu: .venv/.peers
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "there is no GPU"'
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 8 -m cuda
	$(BIN)/python -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[hf]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/.peers: benchmarks/requirements.txt .venv/.dev
	$(BIN)/pip install --quiet --no-deps --requirement $<
	touch $@
