# Each target builds the environment it needs. `make test PYTHON=python3.12` chooses the interpreter.
VENV ?= .venv
BIN := $(VENV)/bin
# The CUDA wheels are gigabytes, so only a machine with an NVIDIA card gets them.
# CUDA 13 needs driver 580 and compute capability 7.5.
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ { n++; if ($$1 + 0 < 580 || $$2 + 0 < 7.5) old = 12 } END { if (n) print ",cuda" old }')
EXTRAS := test,lint$(CUDA)

CARDS ?= 8.0 9.0 8.6 8.9 10.0 12.0
PTXAS := $(abspath $(VENV))/ptxas

.PHONY: demo test lint cards

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Mosaic compiles for one card in a process.
cards: $(PTXAS)/.installed
	printf '%s\n' $(CARDS) | JAX_PLATFORMS=cpu PYTHONPATH=$(PTXAS) PATH="$(PTXAS)/nvidia/cu13/bin:$$PATH" xargs -P 2 -I CARD \
		$(BIN)/pytest -q -p no:cacheprovider --card CARD tests/pallas_kernels tests/qjax/model/test_cards.py tests/qjax/test_trials.py $(ARGS)

# Apart from the other packages, since JAX would look for a GPU whenever it found the plugin.
$(PTXAS)/.installed: $(VENV)/.installed
	$(BIN)/python -m ensurepip >/dev/null
	version=$$($(BIN)/python -c "import jax; print(jax.__version__)") && $(BIN)/python -m pip install --quiet --no-deps --upgrade \
		--target $(PTXAS) jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-runtime
	touch $@

$(VENV)/.installed: pyproject.toml
	PYTHON="$(PYTHON)" bash .ci/make-env $(VENV) --editable ".[$(EXTRAS)]"
	touch $@
