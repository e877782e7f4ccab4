PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-narrow test-avx2 test-sse2 lint bench bench-avx2 report gpu-check gpu-sanitize

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadgroup

# What a processor with narrower vectors would run: our kernels, and PyTorch's libraries too.
AVX2 := NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+f16c,+bmi2,+popcnt \
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 FAISS_OPT_LEVEL=AVX2 FAISS_SIMD_LEVEL=AVX2
SSE2 := NUMBA_CPU_NAME=generic ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 MKL_ENABLE_INSTRUCTIONS=SSE4_2
KERNEL_TESTS := $(patsubst %,tests/test_%.py,formulas inputs ops loss topk panels coarse vectors binary memory)
CPU_TESTS := OMP_NUM_THREADS=1 $(BIN)/pytest -q $(filter-out %_ops.py,$(KERNEL_TESTS)) -k "not triton and not torch"

test-narrow: .venv/has-test
	$(MAKE) -j2 -O test-avx2 test-sse2

test-avx2: .venv/has-test
	$(AVX2) $(CPU_TESTS)

test-sse2: .venv/has-test
	$(SSE2) $(CPU_TESTS)

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/pytest bench -q -s --benchmark-quiet

# The AVX2 run has its own Inductor cache, so that it loads nothing that was compiled for AVX-512.
AVX2_CASES := bench/test_scores.py bench/test_models.py bench/test_search.py -q -s --benchmark-quiet \
	-k "(headline and not memory) or (reductions and float32 and not shapes and not bfloat16)"
bench-avx2: .venv/has-bench
	$(AVX2) TORCHINDUCTOR_CACHE_DIR=$(CURDIR)/.venv/inductor-avx2 $(BIN)/pytest $(AVX2_CASES)

report: .venv/has-test
	$(BIN)/python -m bench.report

# These two install nothing: they use $(PYTHON) as it is, which needs PyTorch, Triton, Hypothesis, pytest,
# pytest-xdist and pytest-benchmark. The time limits hold gpu-check under 8 minutes.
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
