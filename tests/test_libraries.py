"""Ids, files and sparse sets."""

import io
import json
import multiprocessing
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import tversky_kernels as tk
from reference import binary as reference
from tests.test_binary import TANIMOTO, assert_same, families, named
from tversky_kernels import binary

NAMES = [f"é {row}" for row in range(1100)]
layouts = pytest.mark.parametrize("layout", ["dense", "sparse"])


def library_of(layout, ids=NAMES):
    return getattr(binary.pack(families(1100, 200), ids=ids), layout)()


def assert_alike(got, expected):
    assert type(got) is type(expected) and torch.equal(got.unpack(), expected.unpack())
    assert (got.ids and got.ids.tolist()) == (expected.ids and expected.ids.tolist())
    assert_same(*(binary.topk(expected[:3], bits, 2, **TANIMOTO) for bits in (got, expected)))


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Index, iter])
@pytest.mark.parametrize("given", [["a", "", "ç\0d"], [2**62, -4, 0]])
def test_ids_are_looked_up_by_what_a_search_returns(form, given):
    ids = binary.pack(np.eye(3), ids=form(given)).ids
    assert list(ids) == given and ids[torch.tensor(2)] == given[2] and type(ids[0]) is type(given[0])
    assert ids[torch.tensor([[2], [0]])].tolist() == [[given[2]], [given[0]]]
    assert ids[1:].tolist() == ids[[False, True, True]].tolist() == given[1:]
    assert ids[torch.tensor([], dtype=torch.int64)].tolist() == ids[[]].tolist() == []
    with pytest.raises(IndexError, match="out of bounds"):
        ids[3]


def test_an_unfilled_place_has_no_id():
    library = binary.pack(np.eye(3), ids=["a", "b", "c"])
    indices = binary.topk([1, 0, 0], library, 2, threshold=0.5, **TANIMOTO).indices
    assert indices.tolist() == [0, -1]
    for index in indices, indices[1], -1:
        with pytest.raises(IndexError, match="no target fills"):
            library.ids[index]


@layouts
@pytest.mark.parametrize("ids", [NAMES, range(1100), None], ids=["strings", "integers", "none"])
def test_a_file_holds_the_ids_and_the_index(tmp_path, monkeypatch, layout, ids):
    library = library_of(layout, ids)
    tk.save(library, tmp_path / "library")
    for module in "scan", "postings":
        monkeypatch.delattr(f"tversky_kernels.backends.cpu.{module}.build_index")
    assert_alike(tk.load(tmp_path / "library"), library)


@layouts
@pytest.mark.parametrize("index", [slice(0), 1, slice(4, 9)])
def test_small_libraries_are_saved_too(tmp_path, layout, index):
    part = library_of(layout)[index]
    tk.save(part, tmp_path / "part")
    back = tk.load(tmp_path / "part")
    assert torch.equal(back.unpack(), part.unpack()) and back.ids.tolist() == part.ids.tolist()


def test_the_index_takes_little_more_than_the_vectors(tmp_path):
    library = binary.from_bytes(torch.randint(256, (20_000, 256), dtype=torch.uint8), bitorder="little")
    tk.save(library, tmp_path / "library")
    assert 2 < (tmp_path / "library").stat().st_size / (20_000 * 256) < 2.2


@pytest.mark.parametrize("rows", [1025, 1030, 1100])
def test_a_mapped_index_starts_on_a_cache_line(tmp_path, rows):
    tk.save(library_of("dense")[:rows], tmp_path / "library")
    assert tk.load(tmp_path / "library").index["columns"].data_ptr() % 64 == 0


@layouts
def test_an_index_of_other_vectors_is_refused(layout):
    library = library_of(layout)
    binary.topk(library[0], library, 1, **TANIMOTO)
    other = tk.concat([library, library])
    other.index.update(library.index)
    with pytest.raises(ValueError, match="made for other vectors"):
        binary.topk(library[0], other, 1, **TANIMOTO)


@layouts
def test_pickles_hold_only_their_rows(layout):
    library = library_of(layout)
    binary.topk(library[0], library, 1, **TANIMOTO)
    assert len(pickle.dumps(library[7])) < len(pickle.dumps(library[5:9])) < 4000 < len(pickle.dumps(library)) / 10
    for bits in library, library[5:9]:
        torch.save(bits, file := io.BytesIO())
        assert_alike(torch.load(io.BytesIO(file.getvalue())), bits)


@pytest.mark.parametrize(("first", "second"), [("dense", "dense"), ("sparse", "sparse"), ("dense", "sparse")])
def test_a_library_grows(first, second):
    whole = library_of(second)
    assert_alike(tk.concat([getattr(whole[:600], first)(), whole[600], whole[601:]]), whole)
    with pytest.raises(ValueError, match="part 1 has no ids"):
        tk.concat([whole, whole.with_ids(None)])
    with pytest.raises(ValueError, match="strings as ids, and others integers"):
        tk.concat([whole, whole.with_ids(range(1100))])


def nearest_in_file(path, row):
    library = tk.load(path)
    return library.ids[binary.topk(library[row], library, 1, **TANIMOTO).indices[0]]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_share_a_file(tmp_path):
    tk.save(binary.pack(torch.rand(1100, 200) < 0.3, ids=NAMES), tmp_path / "library")
    assert nearest_in_file(tmp_path / "library", 0) == NAMES[0]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.starmap(nearest_in_file, [(tmp_path / "library", row) for row in (5, 9)]) == [NAMES[5], NAMES[9]]


def test_what_memory_cannot_hold_goes_to_temporary_files(tmp_path, monkeypatch):
    expected = library_of("dense")
    monkeypatch.setattr("tversky_kernels.core.room.MOST_IN_MEMORY", 1000)
    packed = binary.pack(expected.unpack(), ids=NAMES)
    tk.save(joined := tk.concat([packed[:9], packed[9:]]), tmp_path / "library")
    assert not any(x.untyped_storage().resizable() for x in (packed.words, joined.words, joined.index["columns"]))
    assert_alike(tk.load(tmp_path / "library"), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs files with holes")
def test_a_file_larger_than_memory_opens(tmp_path):
    rows = 1 << 30
    entry = {"version": 1, "kind": "Bits", "tensors": ["counts", "words"], "facts": {"n_bits": 2048}}
    header = {
        "__metadata__": {"tversky_kernels": json.dumps(entry)},
        "words": {"dtype": "I64", "shape": [rows, 32], "data_offsets": [0, 256 * rows]},
        "counts": {"dtype": "I32", "shape": [rows], "data_offsets": [256 * rows, 260 * rows]},
    }
    with (tmp_path / "huge").open("wb") as file:
        file.write((1016).to_bytes(8, "little") + json.dumps(header).ljust(1016).encode())
        file.truncate(1024 + 260 * rows)
    library = tk.load(tmp_path / "huge")
    (tmp_path / "huge").unlink()
    assert library.shape == (rows, 2048) and not library[-1].unpack().any()


def test_sets_from_the_widest_vocabulary(backend):
    last = 2**32 - 1
    sets = binary.from_indices([[last, 5, 5], [], [5, 2**31, last, 7]], 2**32).to(torch.empty(0).device)
    query = binary.from_indices([last, 7], 2**32).to(sets.device)
    assert sets.counts.tolist() == [2, 0, 4] and sets.nbytes < 200
    assert binary.similarity(query, sets, **TANIMOTO).tolist() == [np.float32(1 / 3), 0, 0.5]
    assert binary.topk(query, sets, 3, **TANIMOTO).indices.tolist() == [2, 0, 1]
    assert binary.topk(sets[1], sets, 1, model="contrast").indices.tolist() == [1]
    assert binary.topk(query, sets[1:2], 1, model="contrast").values.tolist() == [-1]
    assert binary.neighbors(sets, 0.5, **TANIMOTO).columns.tolist() == [2, 0]


def test_a_searched_library_of_tags_takes_memory_for_its_ones():
    tags = binary.from_indices(torch.randint(1_000_000, (10_000, 20)), 1_000_000)
    assert binary.topk(tags[7], tags, 1, **TANIMOTO).indices.item() == 7
    assert tags.index and tags.nbytes < 10_000 * 500


@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_scores_and_gradients(backend, weighted):
    u, v = families(5, 70)[[0, 1, 3]], families(9, 70)
    leaves = [torch.tensor([x], requires_grad=True) for x in (1.0, 0.25, 0.5)]
    weights = (torch.randint(9, (70,)) / 8).requires_grad_() if weighted else None
    options = named(*leaves) | {"model": "ratio", "weights": weights}
    expected, sets = reference.similarity(u, v, **options), [binary.pack(x).sparse() for x in (u, v)]
    with torch.no_grad():
        for sides in sets, (u, sets[1]), (sets[0], v):
            assert torch.equal(binary.similarity(*sides, **options), expected.float())
    scores = binary.similarity(*sets, **options), expected
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), leaves + [weights] * weighted) for x in scores))


def test_a_small_weight_survives_in_a_sparse_search(backend):
    u, v = (binary.pack(torch.tensor(x)).sparse() for x in ([1, 1, 0], [[1, 0, 1]]))
    assert binary.topk(u, v, 1, model="contrast", **named(0, 1, 1), weights=[1e30, 3, 4]).values == -7
