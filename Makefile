VENV := .venv
BIN := $(VENV)/bin
PYTHON ?= python$(shell cat .python-version)
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode

.PHONY: demo test test-cluster test-long lint generate benchmark

demo: $(VENV)/installed ## Train a small model on three local nodes, and kill one
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev ## The tests that need neither root nor a cluster
	$(BIN)/pytest -m "not long" --ignore tests/cluster

test-cluster: $(VENV)/installed-dev ## The tests on a real Kubernetes; needs root
	tests/cluster/run.sh -m "not long"

test-long: $(VENV)/installed-dev ## The tests that are too slow for CI; needs root
	$(BIN)/pytest -m long --ignore tests/cluster
	tests/cluster/run.sh -m long

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: $(VENV)/installed-dev ## Write the CRDs and the field reference from the spec's models
	$(BIN)/python -m outlast_api.crd
	$(BIN)/python -m outlast_api.reference >docs/reference.md

benchmark: $(VENV)/installed-dev
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/snapshots.py

$(VENV)/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(VENV)
	scripts/install-torch.sh $(VENV)
	$(INSTALL) --editable '.[train]'
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable '.[dev]'
	scripts/install-minio.sh $(VENV)
	touch $@
