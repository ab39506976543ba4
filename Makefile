PYTHON ?= python3
VENV ?= .venv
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

test: $(VENV)/installed-for-tests
	$(BIN)/python -m pytest -n auto --maxprocesses 8

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	@cuda=$$($(BIN)/python -c '$(FIND_CUDA)') && echo "CUDA extra: $${cuda:-none}" && \
		if [ -n "$$cuda" ]; then $(BIN)/python -m pip install --quiet --editable ".[$$cuda]"; fi
	touch $@

$(VENV)/installed-for-tests: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@
