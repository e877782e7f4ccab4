PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench report gpu-check gpu-sanitize

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/pytest bench -q -s --benchmark-quiet

report: .venv/has-test
	$(BIN)/python -m bench.report

# These two install nothing: they use $(PYTHON) as it is, which needs PyTorch, Triton, Hypothesis, pytest,
# pytest-xdist and pytest-benchmark. The time limits hold gpu-check under 8 minutes.
KERNEL_TESTS := $(patsubst %,tests/test_%.py,formulas inputs ops loss topk binary memory)

gpu-check:
	status=0; \
	timeout 60 $(PYTHON) -m tversky_kernels --device cuda || status=1; \
	timeout 220 $(PYTHON) -m pytest -q -n auto --maxprocesses 12 $(KERNEL_TESTS) -k "triton or gpu or cuda or billion" || status=1; \
	timeout 190 $(PYTHON) -m pytest bench -q -s --benchmark-quiet -m headline --seconds 160 || status=1; \
	exit $$status

gpu-sanitize:
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(PYTHON) -m pytest -q $(KERNEL_TESTS) -k "triton and (odd_sizes or paired or across_blocks)" || exit; \
	done

.venv/has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@
