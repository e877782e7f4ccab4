"""Small models trained from scratch, with a head that was matched to the untrained linear one, or drawn fresh."""

import statistics
from argparse import Namespace

import pytest
import torch
from sklearn.datasets import load_digits
from transformers import GPT2Config, GPT2LMHeadModel, ViTConfig, ViTForImageClassification

import tversky_kernels as tk
from examples import language_model

FEATURES, SEEDS, STEPS, BATCH, CONTEXT = 128, 3, 300, 32, 8
HEADS = {
    "linear": lambda model: model,
    "fresh": lambda model: tk.hf.convert(model, FEATURES, init="scaled"),
    "matched": lambda model: tk.hf.convert(model, FEATURES),
    "matched, K unset": tk.hf.convert,
}


def digits():
    """A model, and its training and test data."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, order = pixels.view(-1, 1, 8, 8).float() / 8 - 1, torch.randperm(len(labels))
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    model = ViTForImageClassification(ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes))
    return model, *({"pixel_values": pixels[rows], "labels": labels[rows]} for rows in order.split(1300))


def words():
    *parts, vocabulary = language_model.read_tokens(Namespace(text=None, context=CONTEXT, vocabulary=500))
    sizes = {"vocab_size": vocabulary, "n_embd": 32, "n_layer": 1, "n_head": 2, "tie_word_embeddings": False}
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=None, eos_token_id=None, **sizes))
    return model, *(dict.fromkeys(("input_ids", "labels"), part.unfold(0, CONTEXT, CONTEXT)) for part in parts)


def loss_after_training(task, head, seed):
    torch.manual_seed(seed)
    model, training, test = task()
    batches = torch.randint(len(training["labels"]), (STEPS, BATCH))
    optimizer = torch.optim.AdamW(head(model).parameters(), lr=3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min(10 * (t + 1) / STEPS, 1 - t / STEPS))
    for rows in batches:
        model(**{name: x[rows] for name, x in training.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return model.eval()(**test).loss.item()


@pytest.mark.parametrize("task", [digits, words])
def test_an_untrained_head_learns(task):
    """The target is the fresh head's loss, and a miss is reported. To do worse than the linear head is a failure."""
    losses = {name: [loss_after_training(task, head, seed) for seed in range(SEEDS)] for name, head in HEADS.items()}
    for name, values in losses.items():
        print(f"\n{task.__name__}, {name}: {statistics.mean(values):.3f} ± {statistics.pstdev(values):.3f}", end="")
    matched, fresh, linear = (statistics.mean(losses[name]) for name in ("matched", "fresh", "linear"))
    print(f"\nmatched against fresh: {matched - fresh:+.3f}" + " (miss)" * (matched > fresh))
    assert matched <= linear
