import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from tversky_kernels import binary

pytestmark = pytest.mark.filterwarnings("error", "ignore:Sparse CSR tensor support is in beta")
ROWS = np.random.default_rng(0).random((7, 167)) < 0.4


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.tolist(),
        lambda x: x.astype(int).tolist(),
        lambda x: x.astype(">u2"),
        lambda x: x.astype(np.float16),
        lambda x: read_only(x.copy()),
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        np.asfortranarray,
        torch.from_numpy,
        lambda x: torch.from_numpy(x).T.contiguous().T.bfloat16(),
        lambda x: list(torch.from_numpy(x)),
        lambda x: (row for row in x),
        lambda x: list(binary.pack(x)),
        pd.DataFrame,
        lambda x: pd.DataFrame(x).convert_dtypes(),
        lambda x: pd.Series(list(x), index=range(7, 0, -1)),
        lambda x: pd.Series(x.tolist()),
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        lambda x: scipy.sparse.coo_array((x.ravel() * 1.0, np.indices(x.shape).reshape(2, -1))),
        lambda x: torch.from_numpy(x).to_sparse(),
        lambda x: torch.from_numpy(x).float().to_sparse_csr(),
        lambda x: binary.from_indices([np.flatnonzero(row)[::-1] for row in x], 167),
        lambda x: binary.from_indices(pd.Series([set(np.flatnonzero(row)) for row in x]), 167),
    ],
)
def test_every_form_packs_alike(form):
    bits = binary.pack(form(ROWS))
    assert bits.shape == (7, 167) and len(bits) == 7
    assert bits.unpack().tolist() == ROWS.tolist()
    assert bits.counts.tolist() == ROWS.sum(1).tolist()


def test_a_column_of_bytes():
    column = pd.Series([b"\x01\x00", b"\x00\x02"], index=[5, 3])
    for bits in binary.pack(column), binary.from_bytes(column), binary.pack(list(map(bytearray, column))):
        assert bits.unpack().nonzero().tolist() == [[0, 0], [1, 9]]


def test_each_backend_counts_across_chunks(backend, monkeypatch):
    monkeypatch.setattr("tversky_kernels.binary.packing.CHUNK_ELEMENTS", 400)
    assert binary.pack(torch.tensor(ROWS)).counts.tolist() == ROWS.sum(1).tolist()


def test_memory_mapped_files(tmp_path):
    np.save(tmp_path / "plain.npy", ROWS)
    np.save(tmp_path / "packed.npy", np.packbits(ROWS, axis=1, bitorder="little"))
    plain, packed = (np.load(tmp_path / name, mmap_mode="r") for name in ("plain.npy", "packed.npy"))
    assert binary.pack(plain).unpack().tolist() == ROWS.tolist()
    assert binary.from_bytes(packed, 167, "little").unpack().tolist() == ROWS.tolist()


@pytest.mark.parametrize("packed", [b"\x01\x02", [1, 2], np.uint8([1, 2]), torch.tensor([1, 2], dtype=torch.uint8)])
def test_bit_order(packed):
    assert binary.from_bytes(packed, bitorder="little").unpack().nonzero().flatten().tolist() == [0, 9]
    assert binary.from_bytes(packed, bitorder="big").unpack().nonzero().flatten().tolist() == [7, 14]


@pytest.mark.parametrize("length", [1, 63, 65, 167, 881])
@pytest.mark.parametrize("bitorder", ["little", "big"])
def test_padding_must_be_zeros(length, bitorder):
    ones = np.arange(900) < np.array([[length], [length + 1]])
    packed = np.packbits(ones, axis=1, bitorder=bitorder)
    bits = binary.from_bytes(packed[:1], np.uint32(length), bitorder)
    assert bits.counts.tolist() == [length]
    assert binary.similarity(bits, bits).item() == length
    with pytest.raises(ValueError, match=f"row 1 has a one at or past position {length}"):
        binary.from_bytes(packed, length, bitorder)


def test_bits_do_not_follow_their_source():
    packed = np.uint8([[1] * 8])
    bits = binary.from_bytes(packed, bitorder="big")
    packed[:] = 255
    assert bits.unpack().sum() == 8


@pytest.mark.parametrize("index", [2, -1, slice(1, 6, 2), [4, 0], (..., 3), ROWS[:, 0], torch.tensor([[1], [2]])])
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_indexing_selects_vectors(index, layout):
    rows = torch.arange(7)[index]
    expected, selected = torch.from_numpy(ROWS)[rows], getattr(binary.pack(ROWS, ids=list("abcdefg")), layout)()[index]
    assert selected.ids.tolist() == ["abcdefg"[row] for row in rows.flatten()]
    assert torch.equal(selected.unpack(), expected)
    assert torch.equal(binary.similarity(selected, ROWS), binary.similarity(expected, ROWS))


def test_moving_and_pickling():
    bits = binary.pack(ROWS)
    assert bits.to("cpu") is bits and bits.to("meta").counts.is_meta
    assert torch.equal(pickle.loads(pickle.dumps(bits)).unpack(), bits.unpack())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: binary.pack(np.uint8([0, 1, 130])), ValueError, "row 0 has 130.*from_bytes"),
        (lambda: binary.pack([4, 9, 2]), ValueError, "row 0 has 4. For lists of positions, use from_indices"),
        (lambda: binary.pack([[0, 1], [3, 1]]), ValueError, 'row 1 has 3.*difference="excess"'),
        (lambda: binary.pack(scipy.sparse.csr_array([[0, 1], [3, 1]])), ValueError, 'row 1 has 3.*"excess"'),
        (lambda: binary.pack([{4, 9}, {2}]), TypeError, "use from_indices"),
        (lambda: binary.pack([[1, 0], None]), ValueError, "row 1 is None"),
        (lambda: binary.pack(pd.Series([np.nan, b"a"])), ValueError, "row 0 is nan"),
        (lambda: binary.pack(pd.DataFrame([[1, 0], [1, None]], dtype="Int8")), ValueError, "row 1 has"),
        (lambda: binary.pack(ROWS, ids=["a"]), ValueError, "1 ids for 7 vectors"),
        (lambda: binary.pack(ROWS[:2], ids=["a", None]), TypeError, "row 1 has None"),
        (lambda: binary.pack(ROWS[:2], ids=[1, 2**63]), ValueError, "row 1 does not fit"),
        (lambda: binary.pack(ROWS[:2], ids="ab"), TypeError, "a sequence of strings"),
        (lambda: binary.from_indices([[1], [2, 9]], 9), ValueError, "row 1 lists position 9"),
        (lambda: binary.from_indices(np.array([[1], [-1]]), 9), ValueError, "row 1 lists position -1"),
        (lambda: binary.from_indices([[1], [2**70]], 9), ValueError, "row 1 lists"),
        (lambda: binary.from_indices([[1], [1.5]], 9), TypeError, "row 1 has 1.5"),
        (lambda: binary.from_indices(ROWS, 167), TypeError, "must be integers; row 0"),
        (lambda: binary.from_indices([[1], None], 9), TypeError, "row 1 must list"),
        (lambda: binary.from_indices([[1]], 2**32 + 1), ValueError, "n_bits must be"),
        (lambda: binary.from_bytes(np.packbits([1, 1, 1]), 3), ValueError, 'bit order: bitorder="big"'),
        (lambda: binary.Bits(torch.zeros(2, 1).long(), torch.zeros(3).int(), 8), ValueError, r"must be int64 \[3, 1\]"),
        (lambda: binary.Bits(torch.zeros(2, 1).long(), torch.zeros(2).int(), 65), ValueError, r"int64 \[2, 2\]"),
        (lambda: binary.Bits(torch.zeros(2, 1).long(), torch.zeros(2).long(), 8), ValueError, "counts must be int32"),
        (lambda: binary.pack(torch.tensor([0.0, torch.nan])), ValueError, "has nan"),
        (lambda: binary.pack([1, -1]), ValueError, "has -1$"),
        (lambda: binary.pack(["0", "1"]), ValueError, "has '0'"),
        (lambda: binary.pack([[1, 0], [1]]), ValueError, "same length.*row 1 has 1"),
        (lambda: binary.pack(1), ValueError, "at least one position"),
        (lambda: binary.from_bytes(np.int64([1])), TypeError, "uint8"),
        (lambda: binary.from_bytes([1.5]), TypeError, "uint8"),
        (lambda: binary.from_bytes([np.int64([300])]), TypeError, "uint8"),
        (lambda: binary.from_bytes([b"ab", b"a"]), ValueError, "same length"),
        (lambda: binary.from_bytes(b"a", 9), ValueError, "n_bits must be from 1 to 8"),
        (lambda: binary.from_bytes(b"a", bitorder="msb"), ValueError, "bitorder"),
        (lambda: binary.pack(ROWS)[0, 0], IndexError, "too many"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
