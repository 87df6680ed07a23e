PYTHON ?= python3
PROMPT ?= Why is the sky blue?
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := CMakeLists.txt $(shell find csrc -type f)
WORKERS := --numprocesses auto --dist loadfile --no-loadscope-reorder
# Many container images set this, and every process that a test starts would then compile PyTorch's sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint sanitize thread-check vnni-check neon-check gpu-check install-check oldest-check

run: .venv/.installed
	$(BIN)/kvfold run "$(PROMPT)"

test: .venv/.dev .venv/.browser
	$(BIN)/pytest $(WORKERS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc tests/native -type f)
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

# A target's own build, with one CMake option on. -S skips the editable install's hook, so that this build is found.
BUILD_WITH = $(PIP) --no-build-isolation --no-deps --upgrade --target build/$@/site . \
	-Cbuild-dir=build/$@/cmake -Ccmake.define.$(1)=ON -Cinstall.strip=false
TEST_KERNELS = PYTHONPATH="build/$@/site:$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')" \
	$(BIN)/python -S -m pytest tests/kernels --capture sys

sanitize: .venv/.dev
	$(call BUILD_WITH,KVFOLD_SANITIZE)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(TEST_KERNELS) -k "not reference"

# Needs a CPU with AVX-512 and VNNI. On one with AVX-VNNI, `make test` runs the real thing.
vnni-check: .venv/.dev
	$(call BUILD_WITH,KVFOLD_EMULATE_AVXVNNI)
	$(TEST_KERNELS) -k avxvnni

thread-check:
	mkdir -p build
	$(CXX) -std=c++20 -O1 -g -fsanitize=thread -w -Icsrc csrc/thread_pool.cpp tests/native/pool_check.cpp -o build/pool_check
	build/pool_check

# Needs g++-aarch64-linux-gnu and qemu-user, as Debian names them.
neon-check: .venv/.tools
	$(BIN)/cmake -S . -B build/neon -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
	$(BIN)/cmake --build build/neon --parallel
	qemu-aarch64 -cpu neoverse-n1 build/neon/isa_check neon

# Runs in the caller's Python, with nothing built or installed.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py

install-check: .venv/.dev
	bash .ci/install-check

oldest-check: .venv/.dev .venv/.browser
	bash .ci/oldest-check $(WORKERS)

.venv/.tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip
	$(PIP) scikit-build-core nanobind cmake ninja
	touch $@

.venv/.installed: .venv/.tools pyproject.toml $(NATIVE)
	@echo "Installing kvfold and compiling its kernels. The first time, this takes a few minutes."
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable ".[serve]"
	touch $@

.venv/.dev: .venv/.tools pyproject.toml $(NATIVE)
	@echo "Installing kvfold with its test tools. The first time, this takes a few minutes."
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --no-compile --editable ".[dev]"
	touch .venv/.installed $@

# The page's tests take the Chromium on PATH. Without one, root installs Debian's, and anyone else gets Playwright's.
.venv/.browser: | .venv/.dev
	command -v chromium \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq --no-install-recommends chromium >/dev/null; } \
		|| $(BIN)/playwright install --only-shell chromium
	touch $@
