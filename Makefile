PYTHON ?= python3
VENV ?= .venv
# More for pip, such as a version of torch or megatron-core.
PINS ?=
EXTRAS ?= dev,formats
# More for pytest, such as: -k resume
ARGS ?=

BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runnable
INSTALLED := $(VENV)/.installed
BUILT_FROM := pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: demo test lint gpu-check gpu-wheels test-gpu test-install image test-image fuzz bench bench-gpu clean

demo: $(RUNNABLE)
	$(BIN)/mmdata demo

# Hundreds of processes import the package, and under PYTHONDONTWRITEBYTECODE each would compile it.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q megatron_mmdata
	$(BIN)/pytest -n auto --maxprocesses 8 --maxschedchunk 1 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# docs/tasks/gpu-check.md describes these. Only gpu-wheels needs a network, and none changes an environment.
# They use the virtual environment if there is one, else $(PYTHON).
GPU_PYTHON = $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
WHEELS ?= .wheels
OUT ?= build/gpu-check
GPU_CHECK = $(GPU_PYTHON) -m gpu_check --wheels '$(WHEELS)' --out '$(OUT)'

gpu-check:
	$(GPU_CHECK) $(ARGS)

gpu-wheels:
	$(GPU_PYTHON) -m gpu_check.wheels '$(WHEELS)' $(ARGS)

test-gpu: export PYTEST_ADDOPTS = $(ARGS)
test-gpu:
	$(GPU_CHECK) build kernels

bench-gpu:
	$(GPU_CHECK) build timing cost $(if $(shell command -v nvidia-smi),,--rehearse)

test-install: $(INSTALLED)
	PYTHON=$(BIN)/python bash .ci/installs.sh $(or $(ARGS),wheel sdist git)

# With no BASE_IMAGE, the base is the one that the Dockerfile names.
BASE_IMAGE ?=
IMAGE ?= megatron-mmdata
image:
	buildah bud $(if $(BASE_IMAGE),--build-arg BASE_IMAGE='$(BASE_IMAGE)') $(ARGS) --file docker/Dockerfile --tag '$(IMAGE)' .

test-image: $(INSTALLED)
	PYTHON=$(BIN)/python bash .ci/image.sh

fuzz: $(INSTALLED)
	PYTHON=$(BIN)/python tests/fuzz/run.sh $(or $(ARGS),600 tar image idx fasta pixels)

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[bench]' $(PINS)
	$(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info megatron_mmdata/*.so

# With no GPU, a CPU build of torch saves gigabytes where the package index has one.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	command -v nvidia-smi >/dev/null || $(BIN)/pip install --quiet torch==2.13.0+cpu 2>/dev/null || true

$(RUNNABLE): $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . $(PINS)
	touch $@

$(INSTALLED): $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]' $(PINS)
	touch $@ $(RUNNABLE)
