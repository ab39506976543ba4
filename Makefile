PYTHON ?= python3
VENV ?= .venv
# The PyTorch that the tests are run with. For a CUDA 12 driver, name a build for that.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# Prints cu13, cu12 or nothing, by what the driver and the cards can run.
FIND_CUDA := from precision_select.diagnostics.installation import cuda_extra; \
	from precision_select.hardware.devices import inventory; print(cuda_extra(inventory()) or "")

.PHONY: demo test

demo: $(VENV)/installed
	$(BIN)/precision-select report
	$(BIN)/precision-select compare
	$(BIN)/python examples/tuning.py
	$(BIN)/precision-select trial examples/contraction.py

# Each worker has a core, so threads of its own would only get in the others' way.
test: $(VENV)/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@cuda=$$($(BIN)/python -c '$(FIND_CUDA)') && echo "CUDA extra: $${cuda:-none}" && \
		if [ -n "$$cuda" ]; then $(BIN)/python -m pip install --quiet --editable ".[$$cuda]"; fi
	touch $@

$(VENV)/installed-for-tests: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[test]" $(TORCH)
	touch $@
