# Once .venv exists its Python is used, so a PYTHON that was named for set-up need not be named again.
PYTHON ?= $(firstword $(wildcard .venv/bin/python) python3)
BIN := .venv/bin
# Tests of small models gain more from two processes than from two threads.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --ignore=tests/acceptance -n 2
COMPILE := $(BIN)/uv pip compile --universal --python-version 3.11 --annotation-style line \
	--custom-compile-command "make lock" --quiet
LINUX := sys_platform == 'linux'

.PHONY: run setup lab test unit acceptance lint lock generate outputs

run: setup
	$(BIN)/shrinklab run $(ARGS)

# This returns at once unless the NVIDIA driver, its lock or pyproject.toml has changed.
setup:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 14) else \
		"shrinklab needs Python 3.11 to 3.13. Name one: make PYTHON=python3.12")'
	@PYTHONPATH=helpers $(PYTHON) -m tools.install

lab: setup
	$(BIN)/jupyter lab notebooks

test: setup
	$(PYTEST) --dist loadfile --no-loadscope-reorder $(ARGS)

unit: setup
	$(PYTEST) --dist worksteal -m "not slow" $(ARGS)

acceptance: setup
	$(BIN)/pytest tests/acceptance $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	@# Each lesson has a solution.py, so each folder is checked alone.
	for folder in lab-materials/[0-9]*/; do $(BIN)/mypy $$folder*.py || exit 1; done

generate: setup
	$(BIN)/python -m tools.generate

outputs: setup
	$(BIN)/python -m tools.outputs

# torch 2.10.0 and vLLM 0.19.1 are the last releases whose default wheels are built for CUDA 12.
# The CUDA 12 lock starts as a copy of the other, so that the two differ only where they must.
# vLLM 0.19.1 sets few upper bounds, so it gets the packages that were current in its own week.
lock:
	$(COMPILE) pyproject.toml --extra dev -o requirements.txt
	cp requirements.txt requirements-cuda12.txt
	$(COMPILE) pyproject.toml --extra dev --upgrade-package torch==2.10.0 -o requirements-cuda12.txt
	echo "vllm==0.36.0; $(LINUX)" | $(COMPILE) - -o requirements-vllm.txt
	echo "vllm==0.19.1; $(LINUX)" | $(COMPILE) - --exclude-newer 2026-04-25 -o requirements-vllm-cuda12.txt
