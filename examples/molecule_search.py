"""Search the National Cancer Institute molecules that ship with RDKit for the nearest to a query.

python examples/molecule_search.py "CC(=O)Oc1ccccc1C(=O)O"
"""

import argparse
from pathlib import Path

from rdkit import Chem, RDConfig, RDLogger
from rdkit.Chem import rdFingerprintGenerator

import tversky_kernels as tk

MORGAN = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)


def nci_molecules():
    RDLogger.DisableLog("rdApp.*")
    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()
    return [molecule for line in lines if (molecule := Chem.MolFromSmiles(line.split()[0]))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("smiles", nargs="?", default="CC(=O)Oc1ccccc1C(=O)O", help="the query (default: aspirin)")
    smiles = parser.parse_args().smiles
    if not (molecule := Chem.MolFromSmiles(smiles)):
        parser.error(f"{smiles!r} is not a valid SMILES string")

    molecules = nci_molecules()
    library = tk.binary.pack(MORGAN.GetFingerprints(molecules), ids=map(Chem.MolToSmiles, molecules))
    for title, model in (
        ("Most alike (Tanimoto)", {"model": "tanimoto"}),
        ("Containing most of the query", {"model": "ratio", "alpha": 0.95, "beta": 0.05}),
    ):
        print(title)
        scores, indices = tk.binary.topk(MORGAN.GetFingerprint(molecule), library, 5, **model)
        for score, name in zip(scores, library.ids[indices], strict=True):
            print(f"  {score:.3f}  {name}")
    pairs = len(tk.binary.neighbors(library, 0.9, model="tanimoto").rows) // 2
    print(f"{pairs} pairs among {len(library)} molecules have a Tanimoto of 0.9 or more")


if __name__ == "__main__":
    main()
