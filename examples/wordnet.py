"""Learn "is a kind of" from WordNet's nouns, on a text encoder that is first frozen and then trained too.

    python examples/wordnet.py /usr/share/wordnet

The data is WordNet 3.0, by Princeton University (Miller, 1995). Debian packages it as wordnet-base.
"""

import argparse
import copy
import zlib
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn
from tqdm import trange
from transformers import AutoModel, AutoTokenizer

import tversky_kernels as tk

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SHARPNESS = 20  # the usual factor from scores of unit-length embeddings to logits
RETRIEVAL, DIRECTION, BOTH = (1, 0), (0, 1), (1, 8)  # weights of the two losses
TOP = 10


class Pairs:
    """(hyponym, hypernym) pairs, as rows of indices into `terms`."""

    def __init__(self, pairs):
        self.terms = sorted({term for pair in pairs for term in pair})
        index = {term: i for i, term in enumerate(self.terms)}
        self.rows = torch.tensor([(index[a], index[b]) for a, b in pairs])


def read_splits(folder):
    """Training, validation and test pairs. Terms are dealt 3:1:1, and a pair that would join two splits is dropped."""
    lines = (folder / "data.noun").read_text().splitlines()
    synsets = [line.split(" | ")[0].split() for line in lines if not line.startswith(" ")]
    name = {fields[0]: fields[4].replace("_", " ").lower() for fields in synsets}
    pairs = {(name[f[0]], name[f[i + 1]]) for f in synsets for i, pointer in enumerate(f) if pointer == "@"}
    split = {term: max(0, zlib.crc32(term.encode()) % 5 - 2) for term in name.values()}
    one_way = sorted((a, b) for a, b in pairs if (b, a) not in pairs)
    return [Pairs([(a, b) for a, b in one_way if split[a] == split[b] == part]) for part in range(3)]


class Encoder(nn.Module):
    def __init__(self, name, bfloat16):
        super().__init__()
        self.tokenizer, self.bfloat16 = AutoTokenizer.from_pretrained(name), bfloat16
        self.model = AutoModel.from_pretrained(name, attn_implementation="eager")
        self.model.get_input_embeddings().requires_grad_(False)

    def forward(self, terms):
        """Unit-length means of the token states. Terms of like length go together, so that little is padding."""
        order, sums = torch.tensor([len(ids) for ids in self.tokenizer(terms).input_ids]).argsort(stable=True), []
        for group in order.split(96):
            tokens = self.tokenizer([terms[i] for i in group], padding=True, return_tensors="pt")
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
                states = self.model(**tokens).last_hidden_state
            sums.append((states.float() * tokens.attention_mask[..., None]).sum(1))
        return F.normalize(torch.cat(sums)[order.argsort()])


class Baseline(nn.Module):
    """cosine·cos(a, b) + w·(b − a), with the methods of a `TverskySimilarity`."""

    def __init__(self, w, cosine=1.0):
        super().__init__()
        self.w, self.cosine = nn.Parameter(w), nn.Parameter(torch.tensor(cosine))

    def forward(self, a, b):
        return self.cosine * a @ b.T + b @ self.w - (a @ self.w)[:, None]

    def paired(self, a, b):
        return self.cosine * (a * b).sum(1) + (b - a) @ self.w

    def topk(self, a, b, k):
        return self(a, b).topk(k)


def fit(layer, embed, pairs, steps, weights, encoder=None):
    """Pick each hypernym out of its batch, and score each pair above its reverse. `weights` weighs the two losses."""
    groups, batch = [{"params": layer.parameters(), "lr": 2e-3}], 256
    if encoder:
        groups, batch = [{"params": layer.parameters(), "lr": 1e-3}, {"params": encoder.parameters(), "lr": 1e-4}], 128
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1 - step / steps))
    for _ in trange(steps, desc=type(layer).__name__, leave=False):
        rows = pairs.rows[torch.randint(len(pairs.rows), (batch,))]
        a, b = embed(rows.T.flatten()).chunk(2)
        logits = SHARPNESS * layer(a, b)
        retrieval = F.cross_entropy(logits, torch.arange(batch))
        direction = F.softplus(SHARPNESS * layer.paired(b, a) - logits.diag()).mean()
        optimizer.zero_grad()
        (weights[0] * retrieval + weights[1] * direction).backward()
        optimizer.step()
        schedule.step()
    return layer


def share_above_zero(gaps):
    return (1 + gaps.sign().mean().item()) / 2  # a tie counts half


def direction_accuracy(layer, x, pairs):
    a, b = x[pairs.rows.T]
    return share_above_zero(layer.paired(a, b) - layer.paired(b, a))


def hit_rates(queries, found, pairs):
    """How often a right hypernym is first, and in the top 10, among the terms found. The query itself is skipped."""
    right = set(map(tuple, pairs.rows.tolist()))
    ranked = zip(queries.tolist(), found.tolist(), strict=True)
    hits = torch.tensor([[(query, b) in right for b in row if b != query][:TOP] for query, row in ranked])
    return hits[:, 0].float().mean().item(), hits.any(1).float().mean().item()


@torch.no_grad()
def evaluate(layer, x, pairs):
    """Direction accuracy, and the hit rates among all of the split's hypernyms."""
    queries, candidates = pairs.rows[:, 0].unique(), pairs.rows[:, 1].unique()
    found = candidates[layer.topk(x[queries], x[candidates], TOP + 1).indices]
    return direction_accuracy(layer, x, pairs), *hit_rates(queries, found, pairs)


def logistic_regression(x, train, validation_x, validation):
    """Logistic regression on the difference, at the regularisation that does best on the validation pairs."""
    a, b = x[train.rows.T]
    inputs, labels = torch.cat([b - a, a - b]), [1] * len(a) + [0] * len(a)
    fits = (LogisticRegression(C=c, fit_intercept=False).fit(inputs, labels) for c in (0.01, 0.1, 1, 10))
    layers = [Baseline(torch.tensor(fitted.coef_[0]).float() / SHARPNESS, cosine=0.0) for fitted in fits]
    return max(layers, key=lambda layer: direction_accuracy(layer, validation_x, validation))


def compare(pretrained, train, validation, held_out, seeds, length):
    """Yield (stage, model, figures) for each run. `length` scales the numbers of steps."""
    embed = torch.no_grad(lambda encoder, *splits: [encoder(pairs.terms) for pairs in splits])
    x, validation_x, held_out_x = embed(pretrained, train, validation, held_out)
    width = x.shape[1]

    def on_frozen(layer, steps):
        return fit(layer, lambda i: x[i], train, round(length * steps), BOTH)

    def tune(layer, weights):
        encoder = copy.deepcopy(pretrained)
        fit(layer, lambda i: encoder([train.terms[j] for j in i]), train, round(length * 150), weights, encoder)
        return encoder

    cosine = Baseline(torch.zeros(width))
    cosine.w.requires_grad_(False)
    logistic = logistic_regression(x, train, validation_x, validation)
    yield "frozen", "cosine", evaluate(cosine, held_out_x, held_out)
    yield "frozen", "logistic regression", evaluate(logistic, held_out_x, held_out)
    for seed in range(seeds):
        torch.manual_seed(seed)
        linear = on_frozen(Baseline(torch.zeros(width)), 800)
        tversky = on_frozen(tk.TverskySimilarity(width, 1024), 400)
        yield "frozen", "cosine + linear", evaluate(linear, held_out_x, held_out)
        yield "frozen", "Tversky", evaluate(tversky, held_out_x, held_out)

        for name, layer, weights in (
            ("cosine", copy.deepcopy(cosine), RETRIEVAL),
            ("logistic regression", copy.deepcopy(logistic), DIRECTION),
            ("cosine + linear", linear, BOTH),
            # A layer that already fits the training pairs leaves the encoder little to learn.
            ("Tversky", on_frozen(tk.TverskySimilarity(width, 1024), 150), BOTH),
        ):
            encoder = tune(layer, weights)
            if name == "logistic regression":
                tuned_x, tuned_validation_x = embed(encoder, train, validation)
                layer = logistic_regression(tuned_x, train, tuned_validation_x, validation)
            yield "end to end", name, evaluate(layer, *embed(encoder, held_out), held_out)

        torch.manual_seed(seed)
        layer = on_frozen(tk.TverskySimilarity(width, 1024), 150)
        yield "end to end", "Tversky, retrieval", evaluate(layer, *embed(tune(layer, RETRIEVAL), held_out), held_out)


def parser(doc):
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder that holds WordNet's data.noun")
    parser.add_argument("--encoder", default=ENCODER, help="a model's name or folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--bfloat16", action="store_true", help="run the encoder in it, on a CPU that is fast at it")
    parser.add_argument("--validate", action="store_true", help="report on the validation pairs, to tune settings")
    parser.add_argument("--quick", action="store_true", help="one seed and a tenth of the steps")
    return parser


def parse(parser, argv):
    """The arguments, with `length` to scale the steps by; and the pairs to train, validate and report on."""
    args = parser.parse_args(argv)
    if not (args.folder / "data.noun").is_file():
        parser.error(f"{args.folder} has no data.noun")
    args.seeds, args.length = (1, 0.1) if args.quick else (args.seeds, 1)
    train, validation, test = read_splits(args.folder)
    return args, (train, validation, validation if args.validate else test)


def report(results, train, held_out):
    hypernyms = len(held_out.rows[:, 1].unique())
    print(f"{len(train.rows)} pairs to train, {len(held_out.rows)} held out with {hypernyms} hypernyms")
    print(f"{'':32}{'direction':>13}{'top 1':>13}{f'top {TOP}':>13}")
    for (stage, name), runs in results.items():
        figures = (f"{column.mean():7.1f} ± {column.std(correction=0):.1f}" for column in 100 * torch.tensor(runs).T)
        print(f"{stage:12}{name:20}", *figures, sep="")


def main(argv=None):
    args, (train, validation, held_out) = parse(parser(__doc__), argv)
    encoder, results = Encoder(args.encoder, args.bfloat16), defaultdict(list)
    for stage, name, figures in compare(encoder, train, validation, held_out, args.seeds, args.length):
        results[stage, name].append(figures)
    report(results, train, held_out)
    return results


if __name__ == "__main__":
    main()
