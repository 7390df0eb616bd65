PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: install demo test lint docs

install: $(READY)

# torch comes first and by version: 2.13.0 is the release that jobsdk is tested with.
# The constraints make the tests run on the versions that a container installs.
$(READY): pyproject.toml entrypoints/requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jobsdk needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --constraint entrypoints/requirements.txt --editable '.[train,sagemaker,dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

# Tests start hundreds of processes, which must not each compile the source.
test: $(READY)
	$(BIN)/python -m compileall -q jobsdk entrypoints
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --ignore tests/test_wheel.py $(ARGS)

docs: $(READY)
	$(BIN)/python docs/job_table.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Apart from the others, since pip takes minutes to fill its empty environments.
.PHONY: test-install
test-install: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 tests/test_wheel.py
