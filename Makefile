PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run setup lab test unit lint lock generate outputs

run: $(READY)
	$(BIN)/shrinklab run $(ARGS)

setup: $(READY)

lab: $(READY)
	$(BIN)/jupyter lab notebooks

test: $(READY)
	$(BIN)/pytest $(ARGS)

unit: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" -n 2 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	@# Each lesson has a solution.py, so each folder is checked alone.
	for folder in lab-materials/[0-9]*/; do $(BIN)/mypy $$folder*.py || exit 1; done

generate: $(READY)
	$(BIN)/python -m tools.generate

outputs: $(READY)
	$(BIN)/python -m tools.outputs

lock:
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--annotation-style line --custom-compile-command "make lock" --quiet -o requirements.txt

# The kernel is also registered for the user, so that a workbench's own JupyterLab offers it.
$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else \
		"shrinklab needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing about 7 GB of libraries, which takes a few minutes."
	$(BIN)/pip install --quiet --no-deps -r requirements.txt
	$(BIN)/pip install --quiet --no-deps -e .
	$(BIN)/python -m ipykernel install --user --name shrinklab --display-name shrinklab
	touch $@
