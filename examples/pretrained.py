"""Convert a pretrained reranker, check that it is unchanged, fine-tune it beside its linear head, and export it.

    python examples/pretrained.py /usr/share/wordnet

The task is to pick a noun's definition from among those of three sister nouns. The data is WordNet 3.0, by Princeton
University (Miller, 1995). Debian packages it as wordnet-base.
"""

import argparse
import copy
import random
import statistics
import zlib
from collections import defaultdict
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from tqdm import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tversky_kernels as tk

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHOICES, BATCH, LONGEST, FEATURES = 4, 8, 24, 64
FULL = {"steps": 30, "rates": (1e-5, 5e-5, 2.5e-4), "seeds": 3, "validation": 96, "test": 320}
QUICK = {"steps": 4, "rates": (5e-5,), "seeds": 1, "validation": 16, "test": 16}


def read_splits(folder):
    """Training, validation and test questions: a noun and definitions, its own first. Sisters stay in one split."""
    sisters = defaultdict(list)
    for line in (folder / "data.noun").read_text(encoding="utf-8").splitlines():
        entry, _, gloss = line.partition(" | ")
        if not line.startswith(" ") and "@" in (fields := entry.split()):
            sisters[fields[fields.index("@") + 1]].append((fields[4].replace("_", " "), gloss.split(";")[0].strip()))
    splits, chance = ([], [], []), random.Random(0)
    for parent, nouns in sisters.items():
        if len(nouns) >= CHOICES:
            chosen = chance.sample(nouns, CHOICES)
            splits[max(0, zlib.crc32(parent.encode()) % 5 - 2)].append((chosen[0][0], [gloss for _, gloss in chosen]))
    return [chance.sample(split, len(split)) for split in splits]


def encode(tokenizer, questions):
    nouns, glosses = zip(*((noun, gloss) for noun, choices in questions for gloss in choices), strict=True)
    options = {"max_length": LONGEST, "truncation": True, "padding": True, "return_tensors": "pt"}
    return dict(tokenizer(list(nouns), list(glosses), **options))


@torch.no_grad()
def scores_of(model, tokenizer, questions):
    batches = (encode(tokenizer, questions[start : start + BATCH]) for start in range(0, len(questions), BATCH))
    return torch.cat([model.eval()(**batch).logits for batch in batches]).view(-1, CHOICES)


def loss_of(scores):
    return F.cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long))


def figures_of(scores):
    """The accuracy in percent, where a tie is wrong, and the loss."""
    return 100 * (scores[:, 0] > scores[:, 1:].amax(1)).float().mean().item(), loss_of(scores).item()


def fine_tuned(start, tokenizer, questions, steps, rate, seed):
    """A copy, trained in all but its token embedding. A seed gives both heads the same batches and dropout."""
    model, chance = copy.deepcopy(start).train(), random.Random(seed)
    torch.manual_seed(seed)
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(10 * (t + 1) / steps, 1 - t / steps))
    for _ in trange(steps, desc=f"rate {rate:g}, seed {seed}", leave=False, disable=None):
        loss_of(model(**encode(tokenizer, chance.sample(questions, BATCH))).logits.view(-1, CHOICES)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def at_best_rate(start, tokenizer, training, validation, sizes):
    """The rate with the least validation loss on seed 0, and a model for each seed at that rate."""
    tried = {rate: fine_tuned(start, tokenizer, training, sizes["steps"], rate, 0) for rate in sizes["rates"]}
    rate = min(tried, key=lambda rate: loss_of(scores_of(tried[rate], tokenizer, validation)))
    others = (fine_tuned(start, tokenizer, training, sizes["steps"], rate, seed) for seed in range(1, sizes["seeds"]))
    return rate, [tried[rate], *others]


def export(model, tokenizer, questions, path):
    """Write the model as ONNX, and return onnxruntime's largest difference from it on a batch of another shape."""
    example, other = encode(tokenizer, questions[:2]), encode(tokenizer, questions[2 : 2 + BATCH])
    shapes = {name: {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC} for name in example}
    torch.onnx.export(model.eval(), (), path, kwargs=example, dynamic_shapes=shapes, verbose=False)
    (served,) = onnxruntime.InferenceSession(path).run(None, {name: x.numpy() for name, x in other.items()})
    return (torch.from_numpy(served) - model(**other).logits).abs().max().item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wordnet", type=Path, help="the folder that holds data.noun")
    parser.add_argument("--model", default=MODEL, help="a model that gives a pair of texts one score")
    parser.add_argument("--onnx", type=Path, default=Path("reranker.onnx"), help="where to write the exported model")
    parser.add_argument("--quick", action="store_true", help="a few steps, to check that it runs")
    args = parser.parse_args(arguments)
    if not (args.wordnet / "data.noun").is_file():
        parser.error(f"{args.wordnet} has no data.noun")
    sizes = QUICK if args.quick else FULL
    training, validation, test = read_splits(args.wordnet)
    validation, test = validation[: sizes["validation"]], test[: sizes["test"]]
    print(f"{len(training):,} training questions, {len(validation)} for validation, {len(test)} for the test")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    linear = AutoModelForSequenceClassification.from_pretrained(args.model)
    starts = {"linear": linear, "Tversky": tk.hf.convert(copy.deepcopy(linear), FEATURES)}
    before = {name: scores_of(start, tokenizer, test) for name, start in starts.items()}
    results = {"conversion gap": (before["Tversky"] - before["linear"]).abs().max().item()}
    print(f"converting moves no test score by more than {results['conversion gap']:.2g}")

    for name, start in starts.items():
        print("{}, as pretrained: accuracy {:.1f}%, loss {:.3f}".format(name, *figures_of(before[name])))
        rate, models = at_best_rate(start, tokenizer, training, validation, sizes)
        accuracies, losses = zip(*(figures_of(scores_of(model, tokenizer, test)) for model in models), strict=True)
        results[name] = {"loss before": figures_of(before[name])[1], "losses": losses}
        print(
            f"{name}, fine-tuned at {rate:g}: "
            f"accuracy {statistics.mean(accuracies):.1f}% ± {statistics.pstdev(accuracies):.1f}, "
            f"loss {statistics.mean(losses):.3f} ± {statistics.pstdev(losses):.3f}",
            flush=True,
        )

    results["export gap"] = export(models[0], tokenizer, test, args.onnx)
    print(f"wrote {args.onnx}; in onnxruntime no score differs by more than {results['export gap']:.2g}")
    return results


if __name__ == "__main__":
    main()
