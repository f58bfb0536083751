VENV := .venv
BIN := $(VENV)/bin
PYTHON ?= python$(shell cat .python-version)
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode

# For `make images`. BUILDER may also be podman or buildah.
BUILDER ?= docker
TAG ?= $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' helm/outlast/Chart.yaml)
IMAGES ?= operator train

# These need the cores to themselves, or their nodes would seem to fall silent.
WHOLE_RUNS := tests/runtime tests/chaos

.PHONY: demo test test-cluster test-long lint generate benchmark images

demo: $(VENV)/installed ## Train a small model on three local nodes, and kill one
	$(BIN)/python examples/demo.py

test: $(VENV)/installed-dev ## The tests that need neither root nor a cluster
	$(BIN)/pytest -m "not long" -n auto --maxprocesses 4 --dist loadfile \
	    $(addprefix --ignore ,tests/cluster $(WHOLE_RUNS))
	$(BIN)/pytest -m "not long" $(WHOLE_RUNS)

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

generate: $(VENV)/installed-dev ## Write the CRDs, the chart's schema, the references, dashboards and alerts
	$(BIN)/python -m outlast_api.crd
	$(BIN)/python -m outlast_api.reference >docs/reference.md
	$(BIN)/python -m outlast_api.chart_values >helm/outlast/values.schema.json
	$(BIN)/python -m outlast_observability.metrics_reference >docs/metrics.md
	$(BIN)/python -m outlast_observability.dashboards
	$(BIN)/python -m outlast_observability.alerts

images: ## Build both images and push them: make images REGISTRY=registry.example.com/team
	$(if $(REGISTRY),,$(error Say where to push: make images REGISTRY=registry.example.com/team))
	for target in $(IMAGES); do \
	    image=$(REGISTRY:%/=%)/outlast-$$target:$(TAG); \
	    $(BUILDER) build $(BUILD_OPTIONS) --target $$target -t $$image . && \
	    $(BUILDER) push $(PUSH_OPTIONS) $$image || exit; \
	done

benchmark: $(VENV)/installed-dev
	$(BIN)/python benchmarks/throughput.py
	$(BIN)/python benchmarks/snapshots.py
	$(BIN)/python benchmarks/observation.py

$(VENV)/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear $(VENV)
	scripts/install-torch.sh $(VENV)
	$(INSTALL) --editable '.[train]'
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable '.[dev]'
	scripts/install-minio.sh $(VENV)
	scripts/install-prometheus.sh $(VENV)
	touch $@
