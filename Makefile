# Each target installs what it needs. docs/install.md has the details.
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: help demo test build docs notebooks lab lint format nvidia amd check-installs versions wheel macos arm sanitize clean

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

help:  ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 16

demo: build  ## Compare the kernels, check the gradients and draw the state
	@$(BIN)/wkvlab demo

build:  ## Build the Python module into .venv
	@scripts/setup build
	@scripts/build

test:  ## Run the GoogleTest and pytest suites
	@scripts/setup build test
	@scripts/build tests
	build/main/tests/cpp/wkvlab_tests --gtest_brief=1
	ctest --test-dir build/main -R 'simd_isolation|own_kernel' --no-tests=error --output-on-failure
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

docs: build  ## Build the manual and the book into build/docs
	@scripts/setup docs
	$(BIN)/sphinx-build -q -W --keep-going -b html docs build/docs
	@echo build/docs/index.html

notebooks: build  ## Run the notebooks' sources, and write the .ipynb files with their figures
	@scripts/setup docs
	$(BIN)/python scripts/notebooks.py

lab: build  ## Open the notebooks in JupyterLab
	@scripts/setup notebooks
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks

lint:  ## Run ruff, mypy, clang-format, clang-tidy and actionlint
	@scripts/setup build test lint
	@scripts/build tests
	@scripts/lint

format:  ## Format the Python, C++ and HIP sources
	@scripts/setup lint
	@scripts/lint --format

nvidia:  ## Compile and link everything for NVIDIA's sm_90; needs nvcc but no card
	@scripts/setup build
	@scripts/nvidia

amd:  ## Compile and link everything for AMD, and report each kernel's resources; needs no card
	@scripts/setup build
	@scripts/amd/build

check-installs:  ## Test the wheel, the sdist, the CMake package and the build's own logic
	@scripts/setup build test wheel
	$(BIN)/pytest -q tests/toolchain

versions:  ## Test the adapters with the oldest torch and the newest JAX
	@scripts/setup build test
	@scripts/build tests
	@scripts/versions

wheel:  ## Build a manylinux wheel and the sdist into dist/, and try the wheel in a clean environment
	@scripts/setup build wheel
	@scripts/wheel

macos:  ## Cross-compile and link for macOS on Apple silicon; needs no Mac
	@scripts/setup build cross
	@scripts/cross macos

arm:  ## Cross-compile for AArch64 Linux, and run the C++ tests under qemu
	@scripts/setup build
	@scripts/cross linux

sanitize:  ## Run the C++ tests under AddressSanitizer, UBSan and ThreadSanitizer
	@scripts/setup build test
	@scripts/sanitize

clean:  ## Remove what was built, but not .venv or the caches
	rm -rf build python/wkvlab/_*.so
