# Every target sets up what it needs. `make run MODEL=... ARGS="--port 9000"` passes options on.
PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard protos/tokenloom/v1/*.proto)
STUBS_DIR ?= services
RELEASED ?= $(firstword $(shell git rev-parse --revs-only origin/main) $(shell git rev-parse --revs-only main) HEAD)
PINNED := $(notdir $(wildcard tests/release/pinned/*))

.PHONY: run test test-all figures install-agents lint reference stubs check-stubs check-protos check-kernels pin-release

run: .venv/.installed
	exec $(BIN)/tokenloom serve $(MODEL) $(ARGS)

# The tests start hundreds of processes, and without bytecode each would compile the project.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test: .venv/.installed-dev
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-all: test
	$(PYTEST) -m slow $(PYTEST_ARGS)

figures: .venv/.installed-dev
	exec $(BIN)/python -m benchmarks $(if $(LLAMA_CPP),--llama-cpp $(LLAMA_CPP)) $(ARGS)

install-agents: .venv-agents/.installed

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

reference: .venv/.installed-dev
	$(BIN)/python -m tools.reference

stubs: .venv-protos/.installed
	PATH="$(CURDIR)/.venv-protos/bin:$$PATH" python -m grpc_tools.protoc -I protos $(PROTOS) \
		--python_out=$(STUBS_DIR) --grpc_python_out=$(STUBS_DIR) \
		--mypy_out=quiet:$(STUBS_DIR) --mypy_grpc_out=quiet:$(STUBS_DIR)

check-stubs:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) stubs STUBS_DIR=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/tokenloom/v1 services/tokenloom/v1

# Main alone is not enough: a break that has reached main would be compared with itself.
check-protos: .venv/.installed-dev
	set -e; for commit in $(RELEASED) $(PINNED); do \
		rm -rf build/released; mkdir -p build/released; \
		git archive $$commit buf.yaml protos | tar -x -C build/released; \
		$(BIN)/buf breaking --against build/released; \
	done

pin-release: .venv/.installed-dev
	$(BIN)/python -m tests.release.record $$(git rev-parse --short $(or $(COMMIT),HEAD))

check-kernels: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2 tests/worker/cuda/check_compilation.py

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0 --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --editable '.[dev]'
	# TGI's client works with today's huggingface-hub, although it asks for an older one.
	$(BIN)/pip install --no-deps text-generation==0.7.0
	touch $@

# The generator sets users' minimum grpcio and protobuf, so it is pinned, apart from the rest.
.venv-protos/.installed:
	$(PYTHON) -m venv .venv-protos
	.venv-protos/bin/pip install --quiet grpcio-tools==1.76.0 mypy-protobuf==5.1.0
	touch $@

# Real agents for the slow tests. They are pinned, and would hold back the project's own libraries.
AGENTS := tests/agents/programs
.venv-agents/.installed: $(AGENTS)/requirements.txt $(AGENTS)/package-lock.json
	cd $(AGENTS) && npm ci --ignore-scripts --no-audit --no-fund --loglevel error
	$(PYTHON) -m venv --clear .venv-agents
	.venv-agents/bin/pip install --quiet --no-deps --no-compile --requirement $(AGENTS)/requirements.txt
	touch $@
