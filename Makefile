PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: help demo demo-timed test tools lint format

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: $(VENV)/.worker ## Run real workers behind the coordinator, compare it with round robin, then keep serving
	$(BIN)/kv-coordinator demo $(ARGS)

demo-timed: $(VENV)/.base ## The same with modelled compute: no torch and no weights
	$(BIN)/kv-coordinator demo --timed $(ARGS)

test: $(VENV)/.dev ## Run the tests
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

tools: ## Fetch kube-apiserver, etcd, helm, Prometheus and Envoy, without which their tests are skipped
	.ci/tools

lint: $(VENV)/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev ## Format the code
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.worker $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@
