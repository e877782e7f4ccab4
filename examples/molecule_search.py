"""Search the National Cancer Institute molecules that ship with RDKit for the nearest to a query.

python examples/molecule_search.py "CC(=O)Oc1ccccc1C(=O)O"
"""

import argparse
from pathlib import Path

import numpy as np
from rdkit import Chem, RDConfig, RDLogger
from rdkit.Chem import rdFingerprintGenerator

import tversky_kernels as tk

MORGAN = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=2048)


def nci_molecules():
    RDLogger.DisableLog("rdApp.*")
    lines = Path(RDConfig.RDDataDir, "NCI", "first_5K.smi").read_text().splitlines()
    return [molecule for line in lines if (molecule := Chem.MolFromSmiles(line.split()[0]))]


def fingerprints(molecules):
    return np.stack([MORGAN.GetFingerprintAsNumPy(molecule) for molecule in molecules])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("smiles", nargs="?", default="CC(=O)Oc1ccccc1C(=O)O", help="the query (default: aspirin)")
    smiles = parser.parse_args().smiles
    if not (molecule := Chem.MolFromSmiles(smiles)):
        parser.error(f"{smiles!r} is not a valid SMILES string")

    molecules = nci_molecules()
    library, query = tk.binary.pack(fingerprints(molecules)), fingerprints([molecule])[0]
    for title, alpha, beta in ("Most alike (Tanimoto)", 1.0, 1.0), ("Containing most of the query", 0.95, 0.05):
        print(title)
        for score, index in zip(*tk.binary.topk(query, library, 5, 1.0, alpha, beta, model="ratio"), strict=True):
            print(f"  {score:.3f}  {Chem.MolToSmiles(molecules[index])}")
    hits = tk.binary.search(library, library, 0.9, 1.0, 1.0, 1.0, model="ratio")
    print(f"{(hits.rows < hits.columns).sum()} pairs among {len(library)} molecules have a Tanimoto of 0.9 or more")


if __name__ == "__main__":
    main()
