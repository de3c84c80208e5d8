PYTHON ?= python3
VENV ?= .venv
JOBS ?= 4
ARGS ?=

LOCK := requirements.lock
BIN := $(VENV)/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet --constraints $(LOCK)
PYTEST = -m pytest -n $(JOBS) -p no:schemathesis
REFRESH = $(INSTALL) --compile-bytecode --reinstall-package tickwork "$$(echo $(VENV)-bench/wheel/*.whl)[mcp]"

# The tests start Python thousands of times. Without stored bytecode, each start compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help run test lint test-real soak bench lock test-oldest

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F'|' '{printf "make %-12s %s\n", $$1, $$2}'

run: $(VENV)/.run ## Install Tickwork and start the scheduler
	exec $(BIN)/tickwork serve $(ARGS)

test: $(VENV)/.dev ## Run the tests that need only Python
	$(BIN)/python $(PYTEST) --dist worksteal $(ARGS)

lint: $(VENV)/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p build/types && { test -L build/types/tickwork || ln -s ../.. build/types/tickwork; }
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-real: $(VENV)/.real ## Run the tests that need outside programs
	$(BIN)/python $(PYTEST) --dist loadgroup --no-loadscope-reorder tests/real -rs $(ARGS)

soak: JOBS = 2
soak: $(VENV)/.dev ## Run the long forms of the reliability tests
	TICKWORK_SOAK=1 $(BIN)/python $(PYTEST) --dist worksteal --timeout 0 tests/reliability tests/scheduler $(ARGS)

bench: $(VENV)-bench/.bench ## Install a fresh wheel beside the peers, and run the benchmarks
	$(UV) build --quiet --clear --wheel --out-dir $(VENV)-bench/wheel
	$(REFRESH) --python $(VENV)-bench/bin/python
	$(REFRESH) --python $(VENV)-bench/product/bin/python
	$(VENV)-bench/bin/python -m benchmarks $(ARGS)

lock: | $(UV) ## Bring the lock in step with pyproject.toml; ARGS=--upgrade takes newer versions
	$(UV) pip compile pyproject.toml --quiet --universal --python-version 3.11 --all-extras --group dev --group real \
		--no-annotate --custom-compile-command "make lock" --output-file $(LOCK) $(ARGS)

# The test tools have no lower bounds, so they are installed first, from the lock. `--upgrade` then lets uv
# replace what they brought along, such as click.
test-oldest: | $(UV) ## Run the tests on the oldest dependencies that pyproject.toml allows
	$(UV) venv --quiet --clear --python $(BIN)/python $(VENV)-oldest
	$(INSTALL) --python $(VENV)-oldest/bin/python --group dev
	$(UV) pip install --python $(VENV)-oldest/bin/python --resolution lowest-direct --upgrade --editable ".[mcp,notify]"
	$(VENV)-oldest/bin/python $(PYTEST) --dist worksteal $(ARGS)

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Tickwork needs Python 3.11 or later. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(LOCK) uv

$(VENV)/.run: pyproject.toml $(LOCK) | $(UV)
	$(INSTALL) --python $(BIN)/python --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml $(LOCK) | $(UV)
	$(INSTALL) --compile-bytecode --python $(BIN)/python --editable ".[mcp,notify]" --group dev
	@touch $@

$(VENV)/.real: $(VENV)/.dev
	$(INSTALL) --python $(BIN)/python --editable ".[ray]" --group real
	@touch $@

# The systems that the benchmarks compare with have dependencies of their own, which the lock does not hold.
# The `tickwork` that is timed lives apart from them, since peewee imports any database driver that it finds.
$(VENV)-bench/.bench: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(VENV)-bench
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(VENV)-bench/product
	$(UV) pip install --quiet --python $(VENV)-bench/bin/python --compile-bytecode --group bench
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(VENV)-bench/drainers
	$(UV) pip install --quiet --python $(VENV)-bench/drainers/bin/python --compile-bytecode --group drainers
	@touch $@
