"""What the compiler makes of the Triton kernels' real launches. No GPU is needed."""

import json
from functools import cache

import pytest

from tests.test_processes import python

pytest.importorskip("triton")
cross_compile = pytest.importorskip("tests.cross_compile")

# Kernels without products or shared memory come out alike on every card, so one card compiles every case.
SOME = ["small bfloat16", "small float32", "top-k of many", "binary many"]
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
    forward = select(card, "single_pass_kernel", "small bfloat16", "top-k of many")
    for launch in forward + select(card, "single_pass_backward_kernel", "small bfloat16"):
        assert {"HMMA", "HGMMA"} & set(launch["opcodes"]), launch
    assert {"IMMA", "IGMMA"} & set(select(card, "binary_kernel", "many")[0]["opcodes"])


@cards
def test_float32_stays_out_of_tf32(card):
    for launch in select(card, "single_pass_kernel", "float32") + select(
        card, "single_pass_backward_kernel", "float32"
    ):
        assert not {"HMMA", "HGMMA"} & set(launch["opcodes"]), launch


@cards
def test_no_atomics(card):
    for launch in launches(card):
        assert not {"ATOM", "ATOMG", "ATOMS", "RED", "REDG"} & set(launch["opcodes"]), launch


@pytest.mark.xdist_group("sm_90")
class TestHopper:
    def test_float16_gradients_stay_out_of_tf32(self):
        assert not {"HMMA", "HGMMA"} & set(select(90, "single_pass_backward_kernel", "small float16")[0]["opcodes"])

    def test_ratios_and_roots_are_correctly_rounded(self):
        found = [x["approximate"] for x in launches(90) if x["case"] in ("small float32", "odd float32")]
        assert len(found) >= 6 and not any(found)

    def test_the_sum_of_minima_is_near_two_instructions_an_element(self):
        loop = select(90, "feature_sums_kernel", "minima bfloat16")[0]["hot_loop"]
        assert len(loop) / loop.count("FMNMX") <= 2.6

    def test_popcount_is_one_instruction(self):
        assert "POPC" in select(90, "binary_kernel", "one")[0]["opcodes"]

    def test_new_lengths_compile_a_bounded_number_of_variants(self):
        # Triton tells apart lengths of 1, multiples of 16 and the rest.
        assert len(select(90, "single_pass_kernel", "many lengths")) == 3
