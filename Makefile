PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-thorough lint wheel-check

# A CPU takes minutes over the largest cases, so it judges the small ones.
run: .venv/installed
	$(BIN)/opgauge run $$($(BIN)/python -c "import torch; torch.cuda.is_available() or print('--max-bytes 8MB')")

test: .venv/installed
	$(BIN)/pytest -n 2 --dist worksteal

test-thorough:
	OPGAUGE_THOROUGH=1 $(MAKE) test

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: .venv/installed
	.ci/wheel-check

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[all,dev]'
	touch $@
