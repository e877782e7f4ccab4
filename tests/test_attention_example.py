"""examples/attention.py, with PyTorch's flash kernel forced."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import tversky_kernels as tk
from examples import attention


@pytest.fixture(autouse=True)
def flash():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        yield


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("features", "value_width"), [(19, 5), (3, 11)], ids=["narrow values", "wide values"])
def test_values_and_gradients_are_those_of_the_layers_scores(features, value_width, causal):
    layer = tk.TverskySimilarity(6, features, dtype=torch.float64)
    inputs = [torch.randn(2, 3, 7, width, dtype=torch.float64, requires_grad=True) for width in (6, 6, value_width)]
    (queries, keys, values), upstream = inputs, torch.randn_like(inputs[2])
    hidden = torch.full((7, 7), causal).triu(1)
    expected = layer(queries, keys).masked_fill(hidden, -torch.inf).softmax(-1) @ values
    ours, plain = (
        (mixed, *torch.autograd.grad(mixed, [*inputs, *layer.parameters()], upstream))
        for mixed in (attention.tversky_attention(layer, *inputs, is_causal=causal), expected)
    )
    torch.testing.assert_close(ours, plain)


def test_the_scores_are_never_held():
    tokens, sizes = 1024, []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            outputs = result if isinstance(result, (tuple, list)) else [result]
            sizes.extend(output.numel() for output in outputs if isinstance(output, torch.Tensor))
            return result

    model, x = attention.TverskyAttention(16, heads=1, num_features=16), torch.randn(1, tokens, 16)
    with Sizes():
        model(x).sum().backward()
    assert tokens * 32 <= max(sizes) < tokens**2 / 8


def test_it_learns_to_look_up():
    assert attention.main([]) > 0.95
