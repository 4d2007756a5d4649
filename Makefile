# Every target sets up what it needs in .venv. Only Python 3.11+ and make are required.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo docs fleet lint clean
.PHONY: test test-slow test-faults test-online test-pretrained test-long test-aarch64
.PHONY: benchmark benchmark-scaling benchmark-device benchmark-language benchmark-simulation
.PHONY: benchmark-inference benchmark-streaming benchmark-record-dp

demo: .venv/ready
	@$(BIN)/fedet demo

# In the files' own order, since the slowest files have the fewest tests.
test: .venv/ready
	$(PYTEST) --no-loadscope-reorder

# The manual as a site. A broken link fails the build.
docs: .venv/ready
	$(BIN)/python docs/write_api.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Real Ray clusters and Flower fleets on loopback.
test-slow: .venv/ready
	$(PYTEST) -m "slow and not online"

# The part of test-slow that runs real nodes, and kills them and their server.
test-faults: .venv/ready
	$(BIN)/python -m pytest -m slow tests/deployment/test_faults.py tests/deployment/test_node.py

# Tests that build environments of their own.
test-online: .venv/ready
	$(PYTEST) -m "online and not (pretrained or long)"

# Tests that download models from the Hugging Face hub.
test-pretrained: .venv/pretrained
	$(PYTEST) -m "pretrained and not long"

# Whole experiments on Fashion-MNIST and on pretrained models. Run them before a release.
test-long: .venv/pretrained
	$(BIN)/python -m pytest -m long

# Programs exported here, on the aarch64 wheel. Needs qemu-user and micromamba.
test-aarch64: .venv/ready
	tests/deployment/aarch64.sh build/aarch64
	FEDET_DEVICE_ENV=$(CURDIR)/build/aarch64 $(BIN)/python -m pytest -m online \
		tests/deployment/test_device_env.py -k "not stays_small"

# A fleet of two nodes on loopback.
fleet: .venv/ready
	@$(BIN)/python examples/fleet/run.py $(ARGS)

benchmark-device: .venv/ready
	@$(BIN)/python -m benchmarks.device $(ARGS)

benchmark: .venv/pretrained
	$(BIN)/python -m benchmarks.step $(ARGS)

benchmark-inference: .venv/pretrained
	$(BIN)/python -m benchmarks.inference $(ARGS)

benchmark-scaling: .venv/pretrained
	$(BIN)/python -m benchmarks.scaling

benchmark-streaming: .venv/ready
	$(BIN)/python -m benchmarks.streaming $(ARGS)

benchmark-language: .venv/pretrained
	$(BIN)/python -m benchmarks.language $(ARGS)

benchmark-record-dp: .venv/pretrained
	$(BIN)/python -m benchmarks.record_dp $(ARGS)

benchmark-simulation: .venv/ready
	$(BIN)/python -m benchmarks.simulation $(ARGS)

.venv/ready: pyproject.toml
	@echo "Setting up .venv; the first time takes a few minutes."
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	@$(INSTALL) --editable . --group dev
	@touch $@

.venv/pretrained: .venv/ready
	@$(INSTALL) --editable ".[pretrained]" --group dev
	@touch $@

clean:
	rm -rf .venv build dist .mypy_cache .ruff_cache .pytest_cache .import_linter_cache
