# Each target builds the environment it needs. `make test PYTHON=python3.12` chooses the interpreter.
VENV ?= .venv
BIN := $(VENV)/bin
# The CUDA wheels are gigabytes, so only a machine with an NVIDIA card gets them.
# CUDA 13 needs driver 580 and compute capability 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { n++; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 12 } END { if (n) print ",cuda" old }')
EXTRAS := test,lint$(CUDA)

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml
	PYTHON="$(PYTHON)" bash .ci/make-env $(VENV) --editable ".[$(EXTRAS)]"
	touch $@
