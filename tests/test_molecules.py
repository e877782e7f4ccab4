import pytest
import torch

import tversky_kernels as tk
from reference.continuous import best
from tversky_kernels import binary

DataStructs = pytest.importorskip("rdkit.DataStructs")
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
    library, options = binary.pack(torch.tensor(example.fingerprints(molecules))), {"alpha": alpha, "beta": beta}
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
    assert binary.from_bytes(packed).unpack().tolist() == example.fingerprints(molecules[:50]).astype(bool).tolist()


def test_the_example_finds_a_molecule_of_its_library(molecules, monkeypatch, capsys):
    smiles = example.Chem.MolToSmiles(molecules[10])
    monkeypatch.setattr("sys.argv", ["molecule_search.py", smiles])
    example.main()
    assert capsys.readouterr().out.splitlines()[1].split() == ["1.000", smiles]
