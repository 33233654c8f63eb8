# Every target sets up what it needs: the virtual environment, pinned packages and servers.
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# What depends on the planner, the catalogue or the protocol. `NEWEST_TESTS=tests` runs them all.
NEWEST_TESTS := tests/test_migrations.py tests/test_claim.py tests/test_plans.py \
	tests/environments/test_pooler.py tests/environments/test_dead_listener.py -k 'not 10000_picks'

.PHONY: install demo test test-newest test-models chaos soak lint format
.PHONY: bench bench-batching bench-crowd bench-wide
.PHONY: postgres s3 pgbouncer browser nginx faketime aws deploy-tools

install: $(VENV)/.base postgres

demo: install
	$(BIN)/orchestrator demo

test: lint postgres s3 pgbouncer browser nginx faketime aws deploy-tools
	$(BIN)/pytest --numprocesses 3

test-newest: $(VENV)/.dev s3 pgbouncer
	@scripts/install-newest-postgres.sh $(VENV)
	PATH="$(abspath $(VENV))/postgresql-newest/bin:$$PATH" $(BIN)/pytest --numprocesses 3 $(NEWEST_TESTS)

test-models: $(VENV)/.local postgres s3
	$(BIN)/pytest tests/models --timeout 1200

chaos: $(VENV)/.dev postgres s3
	$(BIN)/python -m tests.chaos $(if $(SEED),--seed $(SEED))

soak: $(VENV)/.dev postgres s3
	$(BIN)/python -m benchmarks.soak $(MINUTES)

bench: $(VENV)/.dev $(VENV)/peers/.done postgres s3
	$(BIN)/python -m benchmarks.compare $(VENV)/peers/bin/python

bench-batching: $(VENV)/.dev $(VENV)/peers/.done postgres
	$(BIN)/python -m benchmarks.batching $(VENV)/peers/bin/python

bench-crowd: $(VENV)/.dev postgres
	$(BIN)/python -m benchmarks.crowd

bench-wide: $(VENV)/.dev postgres
	$(BIN)/python -m benchmarks.wide

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

postgres: $(VENV)/.base
	@scripts/install-postgres.sh $(VENV)

s3: $(VENV)/.base
	@scripts/install-s3.sh $(VENV)

pgbouncer: $(VENV)/.base
	@scripts/install-pgbouncer.sh $(VENV)

faketime:
	@scripts/install-faketime.sh

aws: $(VENV)/.base
	@scripts/install-aws.sh $(VENV)

browser:
	@scripts/install-browser.sh

nginx: $(VENV)/.base
	@scripts/install-nginx.sh $(VENV)

deploy-tools: $(VENV)/.base
	@scripts/install-deploy-tools.sh $(VENV)

$(BIN)/pip:
	@scripts/create-venv.sh $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable '.[server]'
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PIP) --editable '.[dev]'
	@touch $@

$(VENV)/.local: $(VENV)/.dev
	$(PIP) --editable '.[local]'
	@touch $@

$(VENV)/peers/.done: benchmarks/peers.txt | $(BIN)/pip
	$(BIN)/python -m venv $(VENV)/peers
	$(VENV)/peers/bin/pip install --quiet --requirement $<
	@touch $@
