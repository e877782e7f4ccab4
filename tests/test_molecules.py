import pandas as pd
import pytest
import torch

import tversky_kernels as tk
from reference.continuous import best
from tversky_kernels import binary

DataStructs = pytest.importorskip("rdkit.DataStructs")
MACCSkeys = pytest.importorskip("rdkit.Chem.MACCSkeys")
example = pytest.importorskip("examples.molecule_search")


@pytest.fixture(scope="module")
def molecules():
    return example.nci_molecules()


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.5, 0.5), (0.9, 0.1), (0, 1)])
def test_agrees_with_rdkit(backend, molecules, alpha, beta):
    molecules = molecules[:200] if backend == "triton" else molecules
    prints = [example.MORGAN.GetFingerprint(molecule) for molecule in molecules]
    scores = [DataStructs.BulkTverskySimilarity(query, prints, alpha, beta) for query in prints[:8]]
    expected = torch.tensor(scores, dtype=torch.float64)
    library, options = binary.pack(prints).to(expected.device), {"alpha": alpha, "beta": beta}
    assert torch.equal(binary.similarity(library[:8], library, model="ratio", **options), expected.float())
    assert torch.equal(
        binary.topk(library[:8], library, 10, model="ratio", **options)[1], best(expected.float(), 10)[1]
    )
    hits = binary.search(library[:8], library, 0.4, model="ratio", **options)
    assert torch.equal(torch.stack(hits[:2], 1), (expected >= 0.4 - 1e-12).nonzero())


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.9, 0.1)])
def test_excess_agrees_with_rdkit_on_counts(backend, molecules, alpha, beta):
    prints = [example.MORGAN.GetCountFingerprint(molecule) for molecule in molecules[:12]]
    expected = [DataStructs.BulkTverskySimilarity(query, prints, alpha, beta) for query in prints[:4]]
    counts = torch.tensor([counted.ToList() for counted in prints], dtype=torch.float64)
    counts = counts[:, counts.any(0)]
    got = tk.similarity(
        counts[:4], counts, None, 1, alpha, beta, intersection="min", difference="excess", model="ratio"
    )
    assert counts.max() > 1
    torch.testing.assert_close(got, torch.tensor(expected, dtype=torch.float64))


def test_rdkit_bytes_load_as_they_are(molecules):
    packed = [DataStructs.BitVectToBinaryText(example.MORGAN.GetFingerprint(molecule)) for molecule in molecules[:50]]
    assert binary.from_bytes(packed).unpack().tolist() == [
        list(example.MORGAN.GetFingerprint(m)) for m in molecules[:50]
    ]


@pytest.mark.parametrize("form", [list, tuple, pd.Series])
def test_rdkit_vectors_pack(molecules, form):
    keys = list(map(MACCSkeys.GenMACCSKeys, molecules[:9]))
    assert binary.pack(form(keys)).unpack().tolist() == [key.ToList() for key in keys]
    assert binary.pack(keys[3]).unpack().tolist() == keys[3].ToList()


def test_unfolded_vectors_stay_sparse(molecules):
    prints = list(map(example.MORGAN.GetSparseFingerprint, molecules[:50]))
    library = binary.pack(prints)
    assert library.nbytes < 50_000 and library.ones.values.max() > 2**31
    expected = torch.tensor(DataStructs.BulkTanimotoSimilarity(prints[7], prints))
    assert torch.equal(binary.similarity(prints[7], library, model="tanimoto"), expected)
    assert torch.equal(binary.topk(prints[7], library, 5, model="tanimoto").indices, best(expected, 5)[1])


def test_a_bad_rdkit_row_is_named(molecules):
    one = example.MORGAN.GetFingerprint(molecules[0])
    with pytest.raises(ValueError, match="row 1 is None, but other rows are ExplicitBitVect"):
        binary.pack([one, None, one])
    with pytest.raises(ValueError, match="row 0 has 2048 positions, and row 1 has 167"):
        binary.pack([one, MACCSkeys.GenMACCSKeys(molecules[0])])
    with pytest.raises(ValueError, match='difference="excess"'):
        binary.pack([example.MORGAN.GetCountFingerprint(molecules[0])])


def test_rdkit_vectors_are_not_read_bit_by_bit(molecules, monkeypatch):
    prints = [example.MORGAN.GetFingerprint(molecule) for molecule in molecules[:9]]
    monkeypatch.delattr(DataStructs.ExplicitBitVect, "__getitem__")
    assert binary.pack(prints).counts.tolist() == [one.GetNumOnBits() for one in prints]


def test_fps_is_as_rdkit_writes_it(molecules, tmp_path):
    keys = list(map(MACCSkeys.GenMACCSKeys, molecules[:9]))
    binary.write_fps(keys, tmp_path / "keys.fps")
    records = [f"{DataStructs.BitVectToFPSText(key)}\t{row}" for row, key in enumerate(keys)]
    assert (tmp_path / "keys.fps").read_text().splitlines() == ["#FPS1", "#num_bits=167", *records]


def test_the_example_finds_a_molecule_of_its_library(molecules, monkeypatch, capsys):
    smiles = example.Chem.MolToSmiles(molecules[10])
    monkeypatch.setattr("sys.argv", ["molecule_search.py", smiles])
    example.main()
    assert capsys.readouterr().out.splitlines()[1].split() == ["1.000", smiles]
