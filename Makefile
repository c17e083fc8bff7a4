PYTHON ?= python3
BIN := .venv/bin
MARKS :=

.PHONY: run install test test-quick lint pytest test-tools

run: install
	$(BIN)/kernwatch collect --suite quick
	@echo "For real history, with alerts, run: $(BIN)/kernwatch dashboard --sample"
	$(BIN)/kernwatch dashboard

install: .venv/compiled

# pip, apt and mypy each use one core, so the steps run side by side.
test:
	@$(MAKE) --no-print-directory --jobs lint pytest

test-quick:
	@$(MAKE) --no-print-directory test MARKS="not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The tests do not wait for `.venv/compiled`: Python keeps the bytecode of what they import.
pytest: export PYTHONDONTWRITEBYTECODE :=
pytest: .venv/installed test-tools
	command -v chromium >/dev/null || $(BIN)/playwright install chromium
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$(MARKS)"

test-tools:
	scripts/ensure_browser.sh
	scripts/ensure_actionlint.sh --optional

.venv/installed: pyproject.toml constraints.txt scripts/install.py
	$(PYTHON) scripts/install.py
	@touch $@

# As pip would, but on every core. Like pip, it passes over files for other versions of Python.
.venv/compiled: .venv/installed
	@$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib src || true
	@touch $@
