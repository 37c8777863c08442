# Each target sets up what it needs in .venv. With PYTHON=/path/to/python it uses that Python and installs nothing.
ifeq ($(origin PYTHON),command line)
  environment =
else
  PYTHON := .venv/bin/python
  environment = $(addprefix .venv/has-,$(1))
  # .venv is installed without bytecode, which takes long. Imports must then be free to cache what they use.
  unexport PYTHONDONTWRITEBYTECODE
endif
BASE_PYTHON ?= python3
CLANG_FORMAT = $(dir $(shell command -v $(PYTHON)))clang-format
CUDA_SOURCES = $(shell find src -name '*.cu' -o -name '*.cuh')
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: reproduce reproduce-all figures test sanitize sweep fingerprint lint lab
.NOTPARALLEL:

reproduce: $(call environment,notebooks)  ## measure the kernels that this machine can, draw everything, and print the key results
	$(PYTHON) -m experiments
	$(PYTHON) notebooks/run.py $(if $(GPU),--gpu $(GPU))
	$(PYTHON) -m experiments.report $(if $(GPU),--gpu $(GPU))

reproduce-all: $(call environment,models)  ## the same, and train and time the whole models too
	$(PYTHON) -m experiments --all
	$(PYTHON) notebooks/run.py $(if $(GPU),--gpu $(GPU))
	$(PYTHON) -m experiments.report $(if $(GPU),--gpu $(GPU))

figures: $(call environment,notebooks)  ## draw from stored results, without measuring
	$(PYTHON) notebooks/run.py $(if $(GPU),--gpu $(GPU))

test: $(call environment,test)  ## one worker for each core, so BLAS must not start threads of its own
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(PYTHON) -m pytest --numprocesses auto

sanitize: $(call environment,test)  ## small cases under compute-sanitizer; needs a GPU and the CUDA toolkit
	$(PYTHON) tests/sanitize.py

sweep: $(call environment,test)  ## every model type in transformers against eager attention, on the CPU
	PYTHONPATH="tests:$$PYTHONPATH" $(PYTHON) -m sweep $(TYPES)

fingerprint: $(call environment,test)  ## hash the kernels' machine code, which decides whether a result is stale
	$(PYTHON) -m experiments.harness.fingerprint $(if $(LIST),--list $(LIST))

lint: $(call environment,test lint)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(CLANG_FORMAT) --dry-run --Werror $(CUDA_SOURCES)

lab: $(call environment,lab)  ## the lab's root is the checkout, so that the notebooks' links to docs/ and src/ open
	$(PYTHON) -m jupyterlab --config=$(CURDIR)/.jupyter/lab_config.py

.venv/bin/python:
	$(BASE_PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | .venv/bin/python
	PYTHONPATH= .venv/bin/python -m pip install --no-compile --editable ".[$*]"
	touch $@
