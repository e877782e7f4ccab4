import pickle

import numpy as np
import pytest
import torch

from tversky_kernels import binary

pytestmark = pytest.mark.filterwarnings("error")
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
    ],
)
def test_every_form_packs_alike(form):
    bits = binary.pack(form(ROWS))
    assert bits.shape == (7, 167) and len(bits) == 7
    assert bits.unpack().tolist() == ROWS.tolist()
    assert bits.counts.tolist() == ROWS.sum(1).tolist()


def test_each_backend_counts_across_chunks(backend, monkeypatch):
    monkeypatch.setattr("tversky_kernels.binary.packing.CHUNK_ELEMENTS", 400)
    assert binary.pack(torch.tensor(ROWS)).counts.tolist() == ROWS.sum(1).tolist()


def test_memory_mapped_files(tmp_path):
    np.save(tmp_path / "plain.npy", ROWS)
    np.save(tmp_path / "packed.npy", np.packbits(ROWS, axis=1, bitorder="little"))
    plain, packed = (np.load(tmp_path / name, mmap_mode="r") for name in ("plain.npy", "packed.npy"))
    assert binary.pack(plain).unpack().tolist() == binary.from_bytes(packed, 167).unpack().tolist() == ROWS.tolist()


@pytest.mark.parametrize("packed", [b"\x01\x02", [1, 2], np.uint8([1, 2]), torch.tensor([1, 2], dtype=torch.uint8)])
def test_bit_order(packed):
    assert binary.from_bytes(packed).unpack().nonzero().flatten().tolist() == [0, 9]
    assert binary.from_bytes(packed, bitorder="big").unpack().nonzero().flatten().tolist() == [7, 14]


@pytest.mark.parametrize("length", [1, 63, 65, 167, 881])
@pytest.mark.parametrize("bitorder", ["little", "big"])
def test_padding_bits_never_count(length, bitorder):
    bits = binary.from_bytes([b"\xff" * 111], np.uint32(length), bitorder)
    assert bits.counts.tolist() == [length]
    assert binary.similarity(bits, bits).item() == length


def test_bits_do_not_follow_their_source():
    packed = np.uint8([[1] * 8])
    bits = binary.from_bytes(packed)
    packed[:] = 255
    assert bits.unpack().sum() == 8


@pytest.mark.parametrize("index", [2, -1, slice(1, 6, 2), [4, 0], (..., 3), ROWS[:, 0], torch.tensor([[1], [2]])])
def test_indexing_selects_vectors(index):
    expected = torch.from_numpy(ROWS)[torch.arange(7)[index]]
    selected = binary.pack(ROWS)[index]
    assert torch.equal(selected.unpack(), expected)
    assert torch.equal(binary.similarity(selected, ROWS), binary.similarity(expected, ROWS))


def test_moving_and_pickling():
    bits = binary.pack(ROWS)
    assert bits.to("cpu") is bits and bits.to("meta").counts.is_meta
    assert torch.equal(pickle.loads(pickle.dumps(bits)).unpack(), bits.unpack())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: binary.pack(np.uint8([0, 1, 130])), ValueError, "got 130.*from_bytes"),
        (lambda: binary.pack(torch.tensor([0.0, torch.nan])), ValueError, "got nan"),
        (lambda: binary.pack([1, -1]), ValueError, "got -1"),
        (lambda: binary.pack(["0", "1"]), ValueError, "got '0'"),
        (lambda: binary.pack([[1, 0], [1]]), ValueError, "same length"),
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
