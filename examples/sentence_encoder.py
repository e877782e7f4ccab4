"""Train a sentence encoder to find a noun's hypernym, save it, and search through FAISS: Tversky beside cosine.

    python -m examples.sentence_encoder /usr/share/wordnet

The data is WordNet 3.0, by Princeton University (Miller, 1995). Debian packages it as wordnet-base.
"""

from pathlib import Path

import faiss
import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Normalize
from sentence_transformers.util import dot_score

import tversky_kernels as tk
from examples import wordnet

FEATURES, STEPS, BATCH = 1536, 60, 64
LEARNING_RATE, LAYER_LEARNING_RATE = 2e-4, 5e-4
SCALES = {"cosine": 20, "Tversky": 30}  # from scores to logits, chosen on the validation pairs


class CorrectedLoss(MultipleNegativesRankingLoss):
    """A document that answers n queries is n times as often a negative. Its label, log n, takes that out again."""

    def compute_loss_from_embeddings(self, embeddings, labels):
        logits = self.scale * self.similarity_fct(*embeddings) - labels
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


LOSSES = {"plain": MultipleNegativesRankingLoss, "corrected": CorrectedLoss}


def build(encoder, similarity):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = SentenceTransformer(encoder, config_kwargs=no_dropout, model_kwargs={"attn_implementation": "eager"})
    model.max_seq_length = 8  # few terms are longer, and a batch is padded to its longest
    model.transformers_model.get_input_embeddings().requires_grad_(False)
    if not isinstance(model[-1], Normalize):
        model.append(Normalize())
    return tk.sbert.convert(model, FEATURES) if similarity == "Tversky" else model


def train(model, loss, pairs, folder, *, steps, seed, bfloat16):
    hyponyms, hypernyms = np.array(pairs.terms)[pairs.rows.T]
    counts = pairs.rows[:, 1].bincount()[pairs.rows[:, 1]]
    data = Dataset.from_dict({"hyponym": hyponyms, "hypernym": hypernyms, "label": counts.log()})
    has_layer = isinstance(model[-1], tk.sbert.TverskyVectors)
    arguments = SentenceTransformerTrainingArguments(
        str(folder),
        router_mapping={"hyponym": "query", "hypernym": "document"},
        learning_rate=LEARNING_RATE,
        learning_rate_mapping={r"layer\.(features|theta|alpha|beta)": LAYER_LEARNING_RATE} if has_layer else {},
        warmup_steps=10,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        bf16=bfloat16,
        use_cpu=model.device.type == "cpu",
        seed=seed,
        save_strategy="no",
    )
    SentenceTransformerTrainer(model, arguments, data, loss=loss).train()
    model.save(str(folder))


def evaluate(model, pairs):
    """The measures of examples/wordnet.py, with the hypernyms served from a FAISS index."""
    queries = model.encode_query(pairs.terms, batch_size=128)
    documents = model.encode_document(pairs.terms, batch_size=128)
    asked, candidates = pairs.rows[:, 0].unique(), pairs.rows[:, 1].unique()
    index = faiss.IndexFlatIP(model.get_embedding_dimension())
    index.add(documents[candidates])
    _, found = index.search(queries[asked], wordnet.TOP + 1)
    a, b = pairs.rows.T
    gaps = model.similarity_pairwise(queries[a], documents[b]) - model.similarity_pairwise(queries[b], documents[a])
    return wordnet.share_above_zero(gaps), *wordnet.hit_rates(asked, candidates[found], pairs)


def main(argv=None):
    parser = wordnet.parser(__doc__)
    parser.add_argument("--models", type=Path, default=Path("models"), help="the folder to save the models in")
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    args, (training, _, held_out) = wordnet.parse(parser, argv)
    steps = round(STEPS * args.length)

    results = {(loss, similarity): [] for loss in args.losses for similarity in SCALES}
    for (loss, similarity), runs in results.items():
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            model, folder = build(args.encoder, similarity), args.models / f"{similarity}-{loss}-{seed}"
            # The cosine model's embeddings have unit length, so the dot product serves both.
            objective = LOSSES[loss](model, SCALES[similarity], dot_score)
            train(model, objective, training, folder, steps=steps, seed=seed, bfloat16=args.bfloat16)
            runs.append(evaluate(SentenceTransformer(str(folder), trust_remote_code=True), held_out))
    wordnet.report(results, training, held_out)
    return results


if __name__ == "__main__":
    main()
