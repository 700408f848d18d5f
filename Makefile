# Each target sets up what it needs in .venv. It takes Python 3.11 or newer and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
TORCH ?= torch==2.13.0
NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

.PHONY: install demo test lint gpu

install: $(VENV)/.installed

demo: $(VENV)/.installed $(VENV)/.weights
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev $(VENV)/.test-weights
	$(BIN)/python -m pytest -q $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find bench csrc examples tests -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \
		| xargs $(BIN)/clang-format --dry-run --Werror

# Downloads nothing: it builds for the Python that already has torch, Triton, pybind11 and pytest.
REPORT ?= build/gpu/report.txt
gpu:
	$(PYTHON) tests/gpu/visit.py $(REPORT)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
	$(PIP) "$(TORCH)"
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(NATIVE)
	$(PIP) -e . -C build-dir=build/editable
	touch $@

$(VENV)/.dev: $(VENV)/.torch $(NATIVE)
	$(PIP) -e ".[dev,peers,plot,ray,report]" -C build-dir=build/editable
	touch $@ $(VENV)/.installed

# Only the weights file of each of these packages is read, so their dependencies are not wanted.
$(VENV)/.weights: $(VENV)/.torch
	$(PIP) --no-deps g2p_en==2.1.0
	touch $@

$(VENV)/.test-weights: $(VENV)/.weights
	$(PIP) --no-deps silero-vad==6.3
	touch $@
