PYTHON ?= python3
LOWEST ?= .venv-lowest
OLDER_TRL ?= 1.9.2
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: quickstart test test-outer test-inner test-lowest lint bench peers gpu-check lab check-install

quickstart: .venv/installed
	$(BIN)/rollwise train quickstart $(ARGS)

# These take about as long as all the others.
OUTER_TESTS := tests/distributed tests/install tests/docs tests/release tests/cli tests/diagnosis \
	tests/families tests/test_parity.py tests/models tests/kernels

# The tests start hundreds of processes, each of which would compile the source if it may not write bytecode.
test: .venv/installed-dev .venv/openenv/installed .venv/triton/installed
	$(BIN)/python -m compileall -q src
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync test-outer test-inner
endif

test-outer:
	$(BIN)/pytest $(OUTER_TESTS)

test-inner:
	$(BIN)/pytest $(addprefix --ignore=,$(OUTER_TESTS))

CORE_TESTS := tests/test_parity.py tests/families tests/models tests/kernels tests/learner tests/samplers/native \
	tests/chat tests/user_code tests/trainer/test_loop.py tests/trainer/test_resuming.py

# PYTHONPATH lets several checkouts share one environment, which takes gigabytes.
test-lowest:
	$(PYTHON) tests/install/lowest.py $(LOWEST)
	PYTHONPATH="$(CURDIR)/src" $(LOWEST)/bin/python -m pytest $(or $(ARGS),$(CORE_TESTS))

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(MAKE) --no-print-directory peers
	$(BIN)/python -m benchmarks.speed $(ARGS)

# The benchmarks also compare with an older TRL, which shares the environment's other packages.
peers: .peers/trl-$(OLDER_TRL)/installed

.peers/trl-%/installed:
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) trl==$*
	touch $@

# It installs nothing, so it also runs offline, with the Python of a GPU image if there is no .venv.
gpu-check:
	PYTHONPATH="$(CURDIR)/src" $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

lab: .venv/installed-dev
	$(BIN)/python -m benchmarks.lab $(ARGS)

check-install:
	$(PYTHON) tests/install/fresh.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@

# openenv needs an older mcp than rollwise does, so the tests' OpenEnv server has an environment of its own.
.venv/openenv/installed: tests/envs/openenv-requirements.txt | .venv/installed
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D)/bin/python install --quiet --no-deps --no-compile --requirement $<
	touch $@

# The tests of the GPU's kernels need Triton, which would change what torch imports if it were in the environment.
# It is built only for Linux. Elsewhere they skip.
.venv/triton/installed: tests/kernels/cuda/triton-requirements.txt | .venv/installed
	rm -rf $(@D) && mkdir $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@
