"""What the compiler makes of the Triton kernels' real launches. No GPU is needed."""

import json
from functools import cache

import pytest
import torch

from tests.test_processes import python

pytest.importorskip("triton")
tiling = pytest.importorskip("tversky_kernels.backends.triton.matmul").tiling
cross_compile = pytest.importorskip("tests.cross_compile")

# Kernels without products or shared memory come out alike on every card, so one card compiles every case.
SOME = ["large bfloat16", "large float32", "small bfloat16", "odd float16", "binary many"]
cards = pytest.mark.parametrize(
    "card", [pytest.param(card, marks=pytest.mark.xdist_group(f"sm_{card}")) for card in cross_compile.CARDS]
)


@cache
def launches(card):
    code = f"from tests.cross_compile import CASES, main; main({card}, {'CASES' if card == 90 else SOME})"
    return [json.loads(line) for line in python(code).splitlines()]


def select(card, kernel, *cases):
    found = [x for x in launches(card) if x["kernel"] == kernel and x["case"].endswith(cases)]
    assert found
    return found


@cards
def test_launches_fit_without_spills(card):
    for launch in launches(card):
        assert launch["shared"] <= cross_compile.CARDS[card].shared_bytes, launch
        assert len(launch["grid"]) == 1 and launch["grid"][0] < 2**31, launch
        assert launch["spilled"] == 0, launch


@cards
def test_low_precision_products_use_the_tensor_cores(card):
    for launch in select(card, "matmul_kernel", "float16") + select(card, "single_pass_kernel", "small bfloat16"):
        assert {"HMMA", "HGMMA"} & set(launch["opcodes"]), launch
    assert {"IMMA", "IGMMA"} & set(select(card, "binary_kernel", "many")[0]["opcodes"])


@cards
def test_float32_stays_out_of_tf32_by_default(card):
    for launch in select(card, "matmul_kernel", "float32"):
        assert not {"HMMA", "HGMMA"} & set(launch["opcodes"]), launch


@cards
def test_no_atomics(card):
    for launch in launches(card):
        assert not {"ATOM", "ATOMG", "ATOMS", "RED", "REDG"} & set(launch["opcodes"]), launch


@pytest.mark.xdist_group("sm_90")
class TestHopper:
    def test_large_products_are_asynchronous(self):
        for launch in select(90, "matmul_kernel", "large bfloat16", "huge bfloat16"):
            loop = [instruction.split(".")[0] for instruction in launch["hot_loop"]]
            waits = sum(instruction.startswith("WARPGROUP.DEPBAR") for instruction in launch["hot_loop"])
            assert "LDGSTS" in loop and loop.count("HGMMA") >= 4 * waits and launch["left_in_flight"] == [1], launch

    def test_the_sum_of_minima_is_near_two_instructions_an_element(self):
        loop = select(90, "feature_sums_kernel", "minima bfloat16")[0]["hot_loop"]
        assert len(loop) / loop.count("FMNMX") <= 2.6

    def test_popcount_is_one_instruction(self):
        assert "POPC" in select(90, "binary_kernel", "one")[0]["opcodes"]

    def test_a_small_head_is_one_launch_forward(self):
        assert [x["kernel"] for x in launches(90) if x["case"] == "small forward"] == ["single_pass_kernel"]

    def test_new_lengths_compile_a_bounded_number_of_variants(self):
        # Triton tells apart lengths of 1, multiples of 16 and the rest, and whether the pairs are a multiple of 16.
        assert len([x for x in launches(90) if x["case"] == "many lengths"]) <= 3 * 2


@pytest.mark.parametrize("itemsize", [2, 4, 8])
def test_tiles_fit_in_64_kib(itemsize):
    x = torch.empty(8192, 1024, dtype={2: torch.bfloat16, 4: torch.float32, 8: torch.float64}[itemsize], device="meta")
    tile = tiling(x, x, cross_compile.Hardware(64 << 10, 40))
    assert tile.stages >= 2 and tile.stages * (tile.rows + tile.columns) * tile.depth * itemsize <= 64 << 10
