# Each target sets up all that it needs, inside the checkout.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PYTEST := $(BIN)/python -m pytest
# Tests start hundreds of processes, which must not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-servers test-frameworks test-gpu lint benchmarks references

demo: $(READY)
	$(BIN)/rankwatch demo

test: $(READY)
	$(PYTEST) -m "not (servers or frameworks or gpu or alone)" -n 4 --dist worksteal
	$(PYTEST) -m "alone and not frameworks"

test-servers: $(READY)
	set -e; for script in scripts/install/servers-*.sh; do bash $$script; done
	$(PYTEST) -m servers

test-frameworks: $(READY)
	printf '%s\n' scripts/install/frameworks-*.sh | xargs -n 1 -P 3 bash
	$(PYTEST) -m "frameworks and not alone" -n 2 --dist loadgroup
	$(PYTEST) -m "frameworks and alone"
	$(PYTEST) -m gpu -p rig.simulated_cuda.device tests/gpu

test-gpu: $(READY)
	$(PYTEST) -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(READY)
	bash scripts/install/benchmark-peers.sh
	$(BIN)/python -m benchmarks

references: $(READY)
	$(BIN)/python scripts/write_references.py
	$(BIN)/python scripts/write_dashboards.py

# torch goes in first and alone, so that nothing else picks its version.
$(READY): pyproject.toml $(wildcard sdk/rankwatch/tensors/c/*)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
