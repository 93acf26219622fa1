# Each target builds the environment it needs. `make test PYTHON=python3.12` chooses the interpreter.
VENV ?= .venv
BIN := $(VENV)/bin
# The CUDA wheels are gigabytes, so only a machine with an NVIDIA card gets them.
EXTRAS := test,lint$(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)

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
