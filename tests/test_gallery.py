"""The examples' quick modes, on tiny files in the real formats."""

import gzip
import struct

import pytest
import torch
from matplotlib import image, pyplot

import tversky_kernels as tk
from examples import digits, fashion_mnist, sentence_encoder, wordnet, xor
from tests.test_sbert import save_encoder


@pytest.fixture(autouse=True)
def headless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def is_a_picture(path):
    return image.imread(path)[..., :3].std() > 0.05


def test_digits(capsys):
    assert min(digits.main(["--quick"]).values()) > 0.9
    printed = capsys.readouterr().out
    assert f"backend        {tk.backend_for('cpu')}" in printed
    assert "plain PyTorch" in printed


@pytest.mark.parametrize("straight_through", [True, False])
def test_the_demo_is_timed_against_the_same_model(straight_through):
    head = tk.TverskyProjection(6, 5, 19, straight_through=straight_through, dtype=torch.float64)
    x, upstream = torch.randn(7, 6, dtype=torch.float64, requires_grad=True), torch.randn(7, 5, dtype=torch.float64)
    ours, plain = (
        (scores, *torch.autograd.grad(scores, [x, *head.parameters()], upstream))
        for scores in (head(x), digits.PlainHead(head)(x))
    )
    torch.testing.assert_close(ours, plain)


def test_xor_by_hand():
    expected = torch.tensor([[0, -0.5], [-0.5, -0.125], [-0.5, -0.125], [0, -0.5]])
    assert torch.equal(xor.by_hand()(xor.BITS), expected)
    assert torch.equal(expected.argmax(1), xor.XOR)


@pytest.mark.parametrize("inputs", xor.INPUTS.values(), ids=["bits", "signs"])
def test_xor_converges_from_18_of_20_seeds(inputs):
    layers = (xor.learn(inputs, seed) for seed in range(20))
    assert sum(converged and torch.equal(layer(inputs).argmax(1), xor.XOR) for layer, converged in layers) >= 18


def test_xor(tmp_path, capsys):
    xor.main(["--quick", "--figures", str(tmp_path)])
    assert "2 of 2 seeds converge" in capsys.readouterr().out
    assert is_a_picture(tmp_path / "xor.png")


def test_fashion_mnist(tmp_path):
    patterns = torch.randint(200, (10, 28, 28))
    for part, count in (("train", 1000), ("t10k", 50)):
        labels = torch.arange(count) % 10
        images = patterns[labels] + torch.randint(56, (count, 28, 28))
        for kind, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + values.dim()}I", 0x800 + values.dim(), *values.shape)
            (tmp_path / f"{part}-{kind}-ubyte.gz").write_bytes(
                gzip.compress(header + values.byte().numpy().tobytes(), 1)
            )
    results = fashion_mnist.main([str(tmp_path), "--quick", "--figures", str(tmp_path / "figures")])
    assert len(results) == 3
    assert all(accuracy > 90 for (accuracy,) in results.values())
    assert is_a_picture(tmp_path / "figures" / "fashion_prototypes.png")
    assert is_a_picture(tmp_path / "figures" / "fashion_prediction.png")


@pytest.fixture
def taxonomy(tmp_path):
    """Each "Kind i" has 12 hyponyms "Sort i j", and one instance, which is not a hyponym."""
    lines = ["  1 A licence comes first, on indented lines."]
    for i in range(90):
        lines.append(f"{100 * i:08} 03 n 02 Kind_{i} 0 synonym 0 001 ~ {100 * i + 1:08} n 0000 | a gloss with @ in it")
        lines += [f"{100 * i + j:08} 03 n 01 Sort_{i}_{j} 0 001 @ {100 * i:08} n 0000 | a gloss" for j in range(1, 13)]
        lines.append(f"{100 * i + 99:08} 03 n 01 Instance_{i} 0 001 @i {100 * i:08} n 0000 | a gloss")
    (tmp_path / "data.noun").write_text("\n".join(lines))
    return tmp_path


def test_wordnet_splits_share_no_term(taxonomy):
    splits = wordnet.read_splits(taxonomy)
    terms = [term for split in splits for term in split.terms]
    assert len(terms) == len(set(terms))
    for split in splits:
        assert len(split.rows) > 10
        for a, b in split.rows.tolist():
            assert split.terms[a].startswith(split.terms[b].replace("kind", "sort") + " ")


def test_wordnet(taxonomy):
    save_encoder(taxonomy / "encoder")
    results = wordnet.main([str(taxonomy), "--quick", "--encoder", str(taxonomy / "encoder")])
    for stage in ("frozen", "end to end"):
        assert results[stage, "cosine"][0][0] == 0.5
        assert results[stage, "logistic regression"][0][0] > 0.9
        assert results[stage, "Tversky"][0][0] > 0.9


def test_sentence_encoder(taxonomy, monkeypatch):
    save_encoder(taxonomy / "encoder")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # model cards look their base model up
    # An encoder that starts from nothing takes larger steps.
    for name, value in {"FEATURES": 64, "STEPS": 200, "BATCH": 32, "LEARNING_RATE": 0.01}.items():
        monkeypatch.setattr(sentence_encoder, name, value)
    folders = ["--encoder", str(taxonomy / "encoder"), "--models", str(taxonomy / "models")]
    results = sentence_encoder.main([str(taxonomy), "--quick", "--losses", "corrected", *folders])
    assert results["corrected", "cosine"][0][0] == 0.5
    for ((_, top_1, _),) in results.values():
        assert top_1 > 0.8  # by chance, 1 in 18
    assert results["corrected", "Tversky"][0][0] != 0.5


def test_the_corrected_loss_is_least_at_the_true_log_probabilities():
    """Three queries in four have document 0. The plain loss would rather score both documents alike."""
    documents, slopes = torch.tensor([0, 0, 0, 1]), {}
    log_counts = torch.tensor([3.0, 1.0]).log().requires_grad_()
    for name, loss in sentence_encoder.LOSSES.items():
        embeddings = [torch.ones(4, 1), log_counts[documents, None]]
        value = loss(None, 1, sentence_encoder.dot_score).compute_loss_from_embeddings(
            embeddings, log_counts.detach()[documents]
        )
        slopes[name] = torch.autograd.grad(value, log_counts)[0][0].item()
    assert slopes == pytest.approx({"corrected": 0, "plain": 0.15}, abs=1e-6)


@pytest.mark.parametrize("example", [fashion_mnist, sentence_encoder, wordnet])
def test_a_folder_without_the_data_is_named(example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        example.main([str(tmp_path)])
    assert str(tmp_path) in capsys.readouterr().err
