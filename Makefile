PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow test-oldest lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,plot]"
	touch $@

demo: install
	$(BIN)/kvcomm demo

test: install
	$(BIN)/pytest -m "not slow"

test-slow: install
	$(BIN)/pytest -m slow

# The tests that touch transformers, on the oldest release that pyproject.toml allows. That one needs an older
# huggingface_hub, which lacks the pytest plugin that the newer one announces.
test-oldest: export PYTHONPATH = $(CURDIR)/.venv/oldest
test-oldest: export PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1
test-oldest: .venv/oldest
	$(BIN)/python -c "import transformers; assert transformers.__version__.startswith('5.17.')"
	$(BIN)/pytest -m "not slow" tests/hf tests/kv tests/prompt tests/engine/test_state.py tests/agents/test_check.py

.venv/oldest: .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --target $@ "transformers==5.17.*"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
