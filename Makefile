PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-thorough lint wheel-check

SMALL := --max-bytes 1MB --search 32

# A CPU takes minutes over the largest cases, so it judges the small ones. The second kernel must fail, with status 1.
# Small cases gain little from threads, which stall each other on a busy machine.
run: export OMP_NUM_THREADS ?= 1
run: .venv/installed
	$(BIN)/opgauge run $$($(BIN)/python -c "import torch; torch.cuda.is_available() or print('$(SMALL)')")
	@printf '\nThe next kernel has a bug that no test on random values can find. opgauge should catch it.\n\n'
	$(BIN)/opgauge run --kernels docs/example/flawed --ops threshold_backward $(SMALL) --no-timing \
		--out opgauge-run/flawed; test $$? = 1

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

# pip would compile the bytecode on one core. A few packages ship files that are not meant to compile.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[all,dev]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@
