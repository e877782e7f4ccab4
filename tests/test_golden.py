"""What release 0.1.0 stored still opens, and gives what it gave then."""

import copy
from pathlib import Path

import pytest
import torch

import tversky_kernels as tk
from reference import binary as reference
from reference.continuous import best

GOLDEN = Path(__file__).parent / "golden"
THEN = torch.load(GOLDEN / "expected.pt")


def unpickled(name):
    return torch.load(GOLDEN / name, weights_only=False)


def assert_scores_as_then(head, compare):
    torch.testing.assert_close(head(THEN["x"]), THEN["head"])
    torch.testing.assert_close(compare(THEN["x"], THEN["b"]), THEN["compare"])


def test_state_dicts():
    states = torch.load(GOLDEN / "states.pt")
    head = tk.TverskyProjection(6, 7, 19, bias=True, model="ratio", difference="subtractmatch")
    compare = tk.TverskySimilarity(6, 19, normalize=True)
    head.load_state_dict(states["head"])
    compare.load_state_dict(states["compare"])
    assert_scores_as_then(head, compare)


def test_pickled_layers():
    layers = unpickled("layers.pt")
    assert_scores_as_then(**layers)
    with layers["head"].prepared():
        assert_scores_as_then(**copy.deepcopy(layers))


def test_prepared():
    torch.testing.assert_close(unpickled("layers.pt")["compare"](THEN["x"], unpickled("prepared.pt")), THEN["compare"])


def test_bits():
    bits, vectors = unpickled("bits.pt"), THEN["vectors"]
    assert torch.equal(bits.unpack(), vectors)
    expected = best(reference.similarity(vectors, vectors, model="ratio").float(), 3)
    torch.testing.assert_close(tuple(tk.binary.topk(bits, bits, 3, model="ratio")), expected)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="PyTorch does not read programs of a later PyTorch")
@pytest.mark.parametrize("name", ["program.pt2", "decomposed.pt2"])
def test_exported_programs(name):
    with torch.no_grad():
        outputs = torch.export.load(GOLDEN / name).module()(THEN["x"], THEN["target"])
    torch.testing.assert_close(outputs, THEN["program"])


def test_converted_model():
    pytest.importorskip("transformers")
    model = tk.hf.load(GOLDEN / "converted")
    assert model.lm_head.features is model.transformer.h[0].mlp.projection.features
    torch.testing.assert_close(model(THEN["tokens"]).logits, THEN["converted"])
