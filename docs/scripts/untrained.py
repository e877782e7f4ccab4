"""How much of a pretrained ranking an untrained layer keeps: the table in docs/gallery.md, on validation pairs.

python -m docs.scripts.untrained /usr/share/wordnet
"""

import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import torch

import tversky_kernels as tk
from examples import wordnet
from tversky_kernels.sbert.conversion import opposed_bases


@torch.no_grad()
def main(folder):
    train, validation, _ = wordnet.read_splits(folder)
    x = wordnet.Encoder(wordnet.ENCODER, bfloat16=False)(validation.terms)
    width, results = x.shape[1], defaultdict(list)
    results["", "cosine"].append(wordnet.evaluate(wordnet.Baseline(torch.zeros(width)), x, validation))
    for count, seed in product((384, 1024, 1536), range(3)):
        torch.manual_seed(seed)
        layer = tk.TverskySimilarity(width, count)
        results[f"K = {count}", "independent draws"].append(wordnet.evaluate(layer, x, validation))
        layer.features.copy_(opposed_bases(count, width))
        results[f"K = {count}", "opposed bases"].append(wordnet.evaluate(layer, x, validation))
    wordnet.report(results, train, validation)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
