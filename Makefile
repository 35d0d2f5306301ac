PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-slow test-oldest lint api

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev,plot,ray]"
	touch $@

demo: install
	$(BIN)/kvcomm demo

test: install .venv/redis
	$(BIN)/pytest -m "not slow"

test-slow: install .venv/redis
	$(BIN)/pytest -m slow

# The store is tested in a real Redis. Without one on the PATH, this gets one into .venv if it can, and installs nothing
# on the system. If it can't, those tests say that they were skipped.
.venv/redis: | .venv/installed
	@command -v redis-server > /dev/null || command -v valkey-server > /dev/null || tests/get_redis.sh $@ \
		|| echo "no redis-server could be had, so the tests that need one will be skipped"

# The tests that touch transformers, on the oldest release that pyproject.toml allows. That one needs an older
# huggingface_hub, which lacks the pytest plugin that the newer one announces.
test-oldest: export PYTHONPATH = $(CURDIR)/.venv/oldest
test-oldest: export PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1
test-oldest: .venv/oldest .venv/redis
	$(BIN)/python -c "import transformers; assert transformers.__version__.startswith('5.17.')"
	$(BIN)/pytest -m "not slow" tests/backends tests/cache tests/prompt tests/engine/test_state.py \
		tests/store/test_engine.py tests/agents/test_check.py

.venv/oldest: .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --target $@ "transformers==5.17.*"

# Lists what is public in tests/data/api.txt. A line that goes from it is a promise broken.
api: install
	$(BIN)/python -m tests.surface

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
