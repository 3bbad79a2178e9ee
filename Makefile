PYTHON ?= python3
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: .venv-demo/installed
	@.venv-demo/bin/handrail demo $(ARGS)

test: .venv/installed
	.venv/bin/pytest -q -n auto --dist worksteal $(ARGS)

# What the tests of the React example and of the real JavaScript clients need.
.PHONY: npm
npm:
	cd examples/react-chat && npm ci --no-audit --no-fund
	cd tests/host/npm && npm ci --no-audit --no-fund

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The demo has an environment of its own, to show that it needs no extra.
.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install -q -e .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q 'pip>=25.1'
	.venv/bin/python -m pip install -q -e '.[all]' --group dev
	touch $@

# The same tests, on the lowest version of each library that pyproject.toml allows.
.PHONY: test-lowest
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q -n auto --dist worksteal $(ARGS)

.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q 'pip>=25.1' uv
	$(@D)/bin/uv pip compile -q pyproject.toml -p $(@D) --extra all --resolution lowest-direct -o $(@D)/lowest.txt
	$(@D)/bin/python -m pip install -q -c $(@D)/lowest.txt -e '.[all]' --group dev
	touch $@

.PHONY: bench
bench: .venv-bench/installed .venv-bench-microsoft/installed .venv-bench-adk/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv-bench/installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install -q 'pip>=25.1'
	.venv-bench/bin/python -m pip install -q -e '.[all]' --group dev --group bench
	touch $@

.venv-bench-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q 'pip>=25.1'
	$(@D)/bin/python -m pip install -q --group bench-$*
	touch $@

.PHONY: wheel
wheel:
	$(PYTHON) .ci/check_wheel.py

.PHONY: soak
soak: .venv/installed
	.venv/bin/python -m benchmarks.soak $(ARGS)
