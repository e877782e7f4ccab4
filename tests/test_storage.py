"""`tk.save`, `tk.load` and `tk.concat`, and what state dicts and pickles carry."""

import io
import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune

import tversky_kernels as tk
from tests.judge import differentiate, label

X = torch.arange(30.0).sin().view(5, 6)
OTHER_OPTIONS = [
    {"model": "ratio", "scale": 19**-0.5},
    {"intersection": "min"},
    {"difference": "subtractmatch"},
    {"normalize": True},
    {"scale": 2.0},
]


def through_torch(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())), file.tell()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "thing é.safetensors"


@pytest.mark.parametrize("options", OTHER_OPTIONS, ids=label)
def test_a_state_dict_names_the_options_that_differ(options):
    saved, other = (torch.nn.Sequential(tk.TverskyProjection(6, 7, 19, **own)) for own in (options, {}))
    (state, _), before = through_torch(saved.state_dict()), other(X)
    with pytest.raises(RuntimeError, match=rf"0 was saved with {next(iter(options))}=.*dict\(state\)"):
        other.load_state_dict(state, strict=False)
    assert torch.equal(other(X), before)
    other.load_state_dict(dict(state))
    assert torch.equal(other[0].weight, saved[0].weight)


def test_options_that_leave_the_scores_alone_may_differ():
    saved = tk.TverskyProjection(6, 7, 19, straight_through=False, init="uniform", smoothing=1, signed=True, alpha=2)
    other = tk.TverskyProjection(6, 7, 19)
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other(X), saved(X))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=label)
@pytest.mark.parametrize("options", [{}, {"model": "ratio", "smoothing": 0.5, "straight_through": False}], ids=label)
def test_layers_come_back_with_their_options(path, options, dtype):
    head, compare = tk.TverskyProjection(6, 7, 19, bias=True, **options), tk.TverskySimilarity(6, 19, **options)
    head.features.requires_grad_(False)
    for layer, inputs in (head.to(dtype), [X.to(dtype)]), (compare.to(dtype), [X.to(dtype)] * 2):
        tk.save(layer, path)
        loaded = tk.load(path)
        assert repr(loaded) == repr(layer)
        assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in layer.parameters()]
        torch.testing.assert_close(differentiate(loaded, inputs), differentiate(layer, inputs), rtol=0, atol=0)


def test_a_layer_whose_prototypes_are_its_bank(path):
    layer = tk.TverskyProjection(6, 7, 7)
    layer.weight = layer.features
    tk.save(layer, path)
    loaded = tk.load(path)
    assert loaded.weight is loaded.features and torch.equal(loaded(X), layer(X))


def test_a_pruned_layer_is_not_saved_with_stale_weights(path):
    layer = prune.l1_unstructured(tk.TverskyProjection(6, 7, 19), "weight", 0.5)
    layer.weight_orig.data.neg_()
    with pytest.raises(ValueError, match="weight is computed"):
        tk.save(layer, path)
    tk.save(prune.remove(layer, "weight"), path)
    assert torch.equal(tk.load(path)(X), layer(X))


@pytest.mark.parametrize("bank", [False, True])
def test_prepared_targets_are_sliced_joined_and_stored(path, bank):
    features = torch.randn(19, 6) if bank else None
    targets, scores = tk.prepare(X, features, normalize=True), tk.similarity(X, X, features, normalize=True)
    tk.save(targets[::2], path)
    for part, columns in [
        (targets[1:3], [1, 2]),
        (targets[-1], [4]),
        (targets[[4, 0]], [4, 0]),
        (targets[torch.arange(5) > 2], [3, 4]),
        (tk.concat([targets[3:], targets[:0], targets[0]]), [3, 4, 0]),
        (tk.load(path), [0, 2, 4]),
        (through_torch(targets[1:])[0], [1, 2, 3, 4]),
    ]:
        assert len(part) == len(columns)
        torch.testing.assert_close(tk.similarity(X, part, features, normalize=True), scores[:, columns])


def test_a_slice_stores_only_its_rows():
    targets = tk.prepare(torch.randn(10_000, 6), None)
    assert through_torch(targets[:2])[1] < targets.projections.nbytes / 50


def test_only_alike_parts_are_joined():
    features = torch.randn(19, 6)
    for other in tk.prepare(X, -features), tk.prepare(X, None), tk.prepare(X, features, normalize=True):
        with pytest.raises(ValueError, match="part 1 was prepared with another"):
            tk.concat([tk.prepare(X, features), other])
    for parts in [], [X], [tk.prepare(X, None), tk.binary.pack(X > 0)]:
        with pytest.raises(TypeError, match="all Prepared or all Bits"):
            tk.concat(parts)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tensors_are_mapped_and_outlive_their_file(path):
    tk.save(tk.prepare(X, None), path)
    first = tk.load(path)
    mappings = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if path.name in line]
    spans = [range(*(int(end, 16) for end in mapping.split("-"))) for mapping in mappings]
    assert any(first.projections.data_ptr() in span for span in spans)
    first.projections[0] = 0
    assert torch.equal(tk.load(path).projections, X)
    tk.save(first[3:], path)
    assert torch.equal(first.projections[1:], X[1:]) and torch.equal(tk.load(path).projections, X[3:])


def test_an_interrupted_save_leaves_the_old_file(path, monkeypatch):
    def interrupted(tensors, name, metadata):
        Path(name).write_bytes(b"half")
        raise KeyboardInterrupt

    tk.save(tk.prepare(X, None), path)
    monkeypatch.setattr("safetensors.torch.save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tk.save(tk.prepare(-X, None), path)
    assert list(path.parent.iterdir()) == [path] and torch.equal(tk.load(path).projections, X)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_file_cut_short_says_so(path, kept):
    tk.save(tk.TverskySimilarity(6, 19), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="cut short"):
        tk.load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, entry: entry.update(version=2), "version 2, from a newer release"),
        (lambda tensors, entry: tensors.pop("bias"), "incomplete: it lacks 'bias'"),
        (lambda tensors, entry: entry["facts"].clear(), "incomplete"),
        (lambda tensors, entry: entry.clear(), "not written by tk.save"),
    ],
)
def test_a_file_that_cannot_be_read_whole_says_why(path, spoil, message):
    tk.save(tk.TverskyProjection(6, 7, 19, bias=True), path)
    with safe_open(path, "pt") as file:
        entry = json.loads(file.metadata()["tversky_kernels"])
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    spoil(tensors, entry)
    save_file(tensors, path, {"tversky_kernels": json.dumps(entry)})
    with pytest.raises(ValueError, match=message):
        tk.load(path)


def test_other_things_are_refused(path):
    with pytest.raises(TypeError, match="got Linear"):
        tk.save(torch.nn.Linear(2, 2), path)
    with pytest.raises(FileNotFoundError):
        tk.load(path)
