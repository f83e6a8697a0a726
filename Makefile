PYTHON ?= python3
BIN := .venv/bin
PROGRAMS := $(CURDIR)/.venv/programs
export PATH := $(PATH):$(PROGRAMS)/redis-server/bin:$(PROGRAMS)/docker-compose/bin
# Compiling only the modules that get imported takes a minute less than compiling all.
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --no-loadscope-reorder --dist loadfile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint programs

demo: .venv/installed
	$(BIN)/splitbatch run examples/chat.jsonl -o out.jsonl \
		--model HuggingFaceTB/SmolLM2-135M-Instruct --prefill 1 --decode 1

test: .venv/extras programs .venv/compiled
	$(PYTEST) -m 'not slow'

test-slow: .venv/extras programs
	$(INSTALL) -e '.[slow]'
	$(PYTEST) -m slow

lint: .venv/extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

programs: .venv/installed
	@.ci/install-programs "$(PROGRAMS)"

# Each of pytest's workers would compile these. With --jobs, this runs while the extras install.
.venv/compiled: .venv/installed
	-$(BIN)/python -c 'import compressed_tensors, openai, pandas, peft'
	touch $@

# Apart, since they are a download of 230 MB that the demo does not need.
.venv/extras: .venv/installed
	$(INSTALL) -e '.[ray,nixl]'
	touch $@

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"splitbatch needs Python 3.11 or newer: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) -e '.[dev]'
	touch $@
