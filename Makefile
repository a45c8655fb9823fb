PYTHON ?= python3
VENV := .venv
PIP := $(VENV)/bin/python -m pip --disable-pip-version-check
INSTALL := $(PIP) install --constraint constraints.txt --editable
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard engine/kernels/cpu/native/*)

.PHONY: run test test-thorough test-large setup clients lint lock

run: $(VENV)/.installed
	@exec $(VENV)/bin/saltgate serve $(ARGS)

test: setup
	$(VENV)/bin/pytest --numprocesses auto $(ARGS)

# The same tests with every seed, size and combination, of which CI has time for a part.
test-thorough: setup
	THOROUGH=1 $(VENV)/bin/pytest --numprocesses auto $(ARGS)

# On published weights that CI has no time for. It downloads 9 GB, and needs 16 GB of free RAM.
test-large: setup
	$(VENV)/bin/pytest tests/large --timeout 3600 $(ARGS)

setup: $(VENV)/.installed-for-tests

# The coding agents, the SDK and the OpenID provider from npm that some tests run.
clients: $(VENV)/clients/.installed

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Pins what pyproject.toml needs, for every platform. ARGS=--upgrade moves the pins forward.
lock: setup
	$(VENV)/bin/uv pip compile pyproject.toml --extra test --universal --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' --output-file constraints.txt --quiet $(ARGS)

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Saltgate needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/clients/.installed: tests/clients/package.json | $(VENV)/bin/pip
	mkdir -p $(@D) && cp $< $(@D)
	npm install --prefix $(@D) --no-audit --no-fund --no-package-lock --loglevel error
	@touch $@

$(VENV)/.installed: $(BUILD_INPUTS) | $(VENV)/bin/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-for-tests: $(BUILD_INPUTS) | $(VENV)/bin/pip
	$(INSTALL) '.[test]'
	@touch $@ $(VENV)/.installed
