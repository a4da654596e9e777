MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
CPP := $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: setup serve test lint constraints gpu-check check-compiler check-java

setup: .venv/.installed

# ARGS go to `tsllm serve`, for example ARGS="--quantize int8".
serve: check-java setup
	exec $(BIN)/tsllm serve "$(MODEL)" --name llm --force $(ARGS)

# ARGS go to pytest. Three processes keep two cores busy, since many tests wait for a server.
test: check-java .venv/.tools
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

# Keeps each pin that still fits. ARGS go to uv, for example ARGS="--upgrade-package torch".
constraints: .venv/.created
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml requirements-dev.txt --all-extras --universal --python-version 3.11 \
	  --no-annotate --custom-compile-command "make constraints" --output-file constraints.txt --quiet $(ARGS)

# Sets nothing up: PYTHON is one that has torch for the GPU, Triton, transformers and pytest.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

check-java:
	@$(PYTHON) -I tsllm/torchserve/java.py

check-compiler:
	@$(CXX) --version >/dev/null 2>&1 || { \
	  echo "tsllm needs a C++17 compiler, and there is no $(CXX). Install one with:"; \
	  echo "  sudo apt-get install g++    (Debian, Ubuntu)"; \
	  echo "  sudo dnf install gcc-c++    (Fedora, RHEL)"; exit 1; } >&2

.venv/.created: | check-compiler
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 11) <= sys.version_info < (3, 15) else "tsllm needs Python 3.11 to 3.14: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	@touch $@

# The install is editable, so only the C++ and the packaging need it again.
.venv/.installed: .venv/.created pyproject.toml constraints.txt CMakeLists.txt $(filter csrc/%,$(CPP))
	$(PIP) --editable .
	@touch $@

# uv installs these two hundred packages in seconds, where pip takes a minute.
.venv/.tools: .venv/.installed requirements-dev.txt
	$(PIP) --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --constraints constraints.txt --requirements requirements-dev.txt
	@touch $@
