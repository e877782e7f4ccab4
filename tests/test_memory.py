"""How working memory grows. Triton is here only with a GPU, since its interpreter is too slow for these sizes."""

import pytest
import torch

import tversky_kernels as tk
from bench.memory import peak_bytes
from tests.judge import KINDS, differentiate, label, problem


@pytest.fixture
def device(backend):
    if backend == "triton" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.empty(0).device.type


@pytest.mark.parametrize("options", KINDS, ids=label)
def test_scores_never_hold_a_value_for_each_pair_and_feature(device, options):
    n, k, m = 300, 1024, 200
    inputs, upstream = problem(n, 8, k, m, torch.float32), torch.ones(n, m)
    peak = peak_bytes(lambda: differentiate(tk.similarity, inputs, upstream, **options), device)
    assert 4 * (n + m) * k < peak < 4 * 16 * ((n + m) * k + n * m) < 4 * n * m * k / 6


def test_broadcast_pairs_take_the_memory_of_all_pairs(device):
    a, b = torch.randn(300, 1, 256), torch.randn(1, 300, 256)
    paired = peak_bytes(lambda: tk.paired_similarity(a, b, None), device)
    assert paired <= peak_bytes(lambda: tk.similarity(a[:, 0], b[0], None), device) + 4 * 300 * 300


@pytest.fixture
def block(device, backend, monkeypatch):
    monkeypatch.setattr(type(tk.backends.get(backend, torch.empty(0).device)), "block_scores", 1 << 16)


@pytest.mark.parametrize("model", ["contrast", "ratio"])
def test_the_loss_never_holds_the_logits(device, block, model):
    inputs, target = problem(3000, 8, 8, 5000, torch.float32), torch.randint(5000, (3000,))
    peak = peak_bytes(lambda: differentiate(tk.cross_entropy, inputs[:3], target=target, model=model), device)
    assert peak < 4 * 3000 * 5000 / 8


def test_searches_never_hold_the_scores(device, block):
    (a, b, features), bits = problem(500, 8, 8, 20_000, torch.float32)[:3], tk.binary.pack(torch.rand(20_000, 64) < 0.5)
    for search in (
        lambda: tk.topk(a, b, features, 3),
        lambda: tk.binary.topk(bits[:500], bits, 3, model="contrast"),
        lambda: tk.binary.search(bits[:500], bits, 25, model="contrast"),
    ):
        assert peak_bytes(search, device) < 4 * 500 * 20_000 / 4
