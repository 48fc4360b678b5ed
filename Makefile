# Each target makes its own environment. It needs only make and Python 3.11 or newer.
VENV ?= .venv
BIN := $(VENV)/bin
# RUNNABLE marks that fedcl is installed, and READY that the tools for development are too.
RUNNABLE := $(VENV)/.runnable
READY := $(VENV)/.installed
LOWEST ?= $(VENV)/lowest

SUITABLE := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python3.11 python3.12 python3.13 python3.14 python; do \
	$$p -c '$(SUITABLE)' 2>/dev/null && echo $$p && break; done)

PARALLEL := -n auto --maxprocesses 4 --dist loadfile
PYTEST := $(BIN)/python -m pytest $(PARALLEL)
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
# A quick subset that reaches the libraries with a lower bound.
LOWEST_TESTS := tests/cli/test_commands.py tests/core tests/data/own/test_arrays.py \
	tests/data/own/test_tables.py tests/data/test_sources.py tests/privacy/test_accounting.py \
	tests/privacy/test_secure_sum.py tests/report/test_bundle.py tests/report/test_command.py \
	tests/results/test_trackers.py tests/sites/test_prometheus.py \
	tests/sites/transport tests/scenario tests/tuning/test_search.py

.PHONY: demo install test test-slow test-lowest test-docker gpu-check lint

demo: $(RUNNABLE)
	$(BIN)/fedcl run quickstart

install: $(READY)

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m slow

# An environment that has the lowest versions itself, and finds all else, torch too, in the usual one.
# pytest would look there for plugins of newer versions, so its two are named.
test-lowest: $(READY)
	$(BIN)/python -m venv --clear --without-pip $(LOWEST)
	{ pwd; $(BIN)/python -c '$(PACKAGES)'; } > "$$($(LOWEST)/bin/python -c '$(PACKAGES)')/usual.pth"
	$(BIN)/python .ci/lowest.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts -r $(LOWEST)/requirements.txt
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(LOWEST)/bin/python -m pytest -p timeout -p xdist $(PARALLEL) $(LOWEST_TESTS)

test-docker: $(READY)
	$(BIN)/python -m pytest -x -m docker tests/docker

gpu-check: $(READY)
	PYTHON=$(BIN)/python benchmarks/gpu_check.sh gpu-check.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): EXTRAS := [dev]
$(RUNNABLE) $(READY): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "fedcl needs Python 3.11 or newer. Name one: make PYTHON=/path/to/python" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".$(EXTRAS)"
	touch $@ $(RUNNABLE)
