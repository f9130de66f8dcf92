# `make run` and `make test` do all their own set-up. ARGS goes to `sdcpd serve`, pytest or scripts/figures.
# GPU=cuda, metal or vulkan builds llama.cpp's code for one, and GPU=none goes back.
# `make install WHEELS=dist` installs what `make dist` has built, with no compiler.
# `make dist ARCH=aarch64` builds them for 64-bit Arm on any machine.
export ARCH GPU DESTDIR WHEELS
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
PACKAGE := pyproject.toml setup.py scripts/set-up.sh scripts/llama-cpp-build.sh $(wildcard sdcpd/engine/kernels/*.[ch])

.PHONY: run test test-gpu test-arm check lint figures dist install uninstall install-user uninstall-user clean

run: .venv/.for-running
	exec env $(if $(filter-out none,$(GPU)),SDCPD_REQUIRE_GPU=true) $(BIN)/sdcpd serve $(ARGS)

test: .venv/.for-developing
	@echo "The tests take 10 to 20 minutes on two cores. The first run also downloads four small models (1.2 GB)."
	$(PYTEST) $(ARGS)

# On Vulkan, unless GPU names another. Metal is no module: the set-up builds it into llama.cpp.
MODULE := $(filter-out metal,$(or $(filter-out none,$(GPU)),vulkan))
test-gpu: .venv/.for-developing
	$(if $(MODULE),module=$$(sh scripts/gpu-module.sh "$(or $(PYTHON),python3)" $(MODULE)) && GGML_BACKEND_PATH=$$module) \
	$(PYTEST) tests/gpu --gpu $(ARGS)

# Under qemu. WHEELS names wheels for Arm that are built already.
test-arm: .venv/.for-developing
	$(if $(WHEELS),,ARCH=aarch64 sh scripts/dist.sh $(BIN)/python build/arm-wheels)
	$(BIN)/pytest tests/arm --arm-wheels "$(or $(WHEELS),build/arm-wheels)" $(ARGS)

check: lint
	$(PYTEST) --quick $(ARGS)

lint: .venv/.for-developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

figures: .venv/.for-developing
	$(BIN)/python -m scripts.figures $(ARGS)

dist:
	@sh scripts/dist.sh "$(or $(PYTHON),python3)" dist

install uninstall:
	@PYTHON="$(PYTHON)" sh scripts/install.sh $@ system

install-user uninstall-user:
	@PYTHON="$(PYTHON)" sh scripts/install.sh $(@:-user=) user

clean:
	rm -rf .venv .pytest_cache build dist *.egg-info sdcpd/engine/kernels/*.so

# A GPU other than the one built for makes the set-up run again.
ifneq ($(GPU),)
ifneq ($(GPU),$(shell cat .venv/gpu 2>/dev/null))
.PHONY: .venv/.for-running .venv/.for-developing
endif
endif

.venv/.for-running: $(PACKAGE)
	@sh scripts/set-up.sh "$(or $(PYTHON),python3)" .venv --editable .
	@touch $@

.venv/.for-developing: $(PACKAGE)
	@sh scripts/set-up.sh "$(or $(PYTHON),python3)" .venv --editable '.[dev]'
	@touch $@ .venv/.for-running
