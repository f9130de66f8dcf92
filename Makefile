# `make run` and `make test` do all their own set-up. ARGS goes to `sdcpd serve` or to pytest.
PYTHON ?= python3
BIN := .venv/bin
PACKAGE := pyproject.toml setup.py $(wildcard sdcpd/engine/kernels/*.[ch])

.PHONY: run test lint clean

run: .venv/.for-running
	exec $(BIN)/sdcpd serve $(ARGS)

test: .venv/.for-developing
	@echo "The tests take about 8 minutes. The first run also downloads two small models (1 GB)."
	$(BIN)/pytest $(ARGS)

lint: .venv/.for-developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv build dist *.egg-info sdcpd/engine/kernels/*.so

.venv/.for-running: $(PACKAGE)
	@sh scripts/set-up.sh "$(PYTHON)" .venv --editable .
	@touch $@

.venv/.for-developing: $(PACKAGE)
	@sh scripts/set-up.sh "$(PYTHON)" .venv --editable '.[dev]'
	@touch $@ .venv/.for-running
