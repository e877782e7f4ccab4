"""Real models before and after `tk.hf.convert`, with no training. It downloads them, and prints under `-s`."""

import copy
import time
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForMaskedLM,
    AutoModelForQuestionAnswering,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import tversky_kernels as tk
from tversky_kernels.matching import Agreement
from tversky_kernels.matching.linear import LARGE_ERROR

PARAGRAPHS = list(dict.fromkeys("\n".join(topics.values()).split("\n\n")))
WINDOWS, WINDOW = 16, 128
LARGEST_GAP = 0.01  # in a class's probability
# The dtype, whether there is calibration, and the largest change in perplexity.
SETTINGS = {
    "calibrated": (torch.float32, True, 0.01),
    "uncalibrated": (torch.float32, False, 0.03),
    "bfloat16": (torch.bfloat16, False, 0.05),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def text_halves(tokenizer):
    """2,048 tokens from the first half of Python's help topics, and as many from the second."""
    ids = torch.tensor(tokenizer("\n\n".join(PARAGRAPHS), verbose=False).input_ids)
    return [half[:: len(half) // WINDOWS][:WINDOWS] for half in ids.unfold(0, WINDOW, WINDOW).chunk(2)]


def sentences(count):
    prose = [
        " ".join(paragraph.split()) for paragraph in PARAGRAPHS if paragraph[:1].isupper() and len(paragraph) > 120
    ]
    return prose[:: len(prose) // count][:count]


def perplexity(model, tokens):
    """From the logits, which both heads round to the model's dtype. The fused loss would not."""
    return torch.stack([model(rows, labels=rows).loss for rows in tokens.split(4)]).mean().exp().item()


def continuations(model, prompts):
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "repetition_penalty": 1.3}
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **options)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_perplexity(name, setting):
    dtype, calibrated, target = SETTINGS[setting]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    calibration, tokens = text_halves(AutoTokenizer.from_pretrained(name))
    before, written = perplexity(model, tokens), continuations(model, tokens[:, :16])
    tk.hf.convert(model, calibration=[{"input_ids": calibration}] if calibrated else None)
    after, same = perplexity(model, tokens), (continuations(model, tokens[:, :16]) == written).all(1).sum()
    print(f"\n{name}, {setting}, K = {model.lm_head.num_features}: {model.agreement}")
    print(f"perplexity {before:.2f} to {after:.2f} ({after / before - 1:+.2%}); {same} of {WINDOWS} continuations kept")
    assert abs(after / before - 1) <= target


def changes(name, model, inputs):
    before = model(**inputs)[0].flatten(0, -2)
    agreement = Agreement.of(tk.hf.convert(model)(**inputs)[0].flatten(0, -2), before, "logits")
    print(f"\n{name}, K = {model.config.tversky['head']['num_features']}: {agreement}")
    return agreement


def text_changes(name, auto_class):
    model, tokenizer = auto_class.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(sentences(32), max_length=24, truncation=True, padding=True, return_tensors="pt")
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(inputs.input_ids)
    return changes(name, model, inputs)


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", AutoModelForSequenceClassification),
        ("distilbert/distilbert-base-cased-distilled-squad", AutoModelForQuestionAnswering),
    ],
)
def test_probabilities_of_text_classes(name, auto_class):
    assert text_changes(name, auto_class).probability_gap < LARGEST_GAP


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [("distilbert/distilbert-base-uncased", AutoModelForMaskedLM), ("google-t5/t5-small", AutoModelForSeq2SeqLM)],
)
def test_probabilities_of_tokens(name, auto_class):
    """The error is below that at which `convert` warns, on text that it has not seen."""
    assert text_changes(name, auto_class).error < LARGE_ERROR


def test_probabilities_of_image_classes():
    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 127.5 - 1
    crops = torch.cat([photos[..., top : top + 224, left : left + 224] for top in (0, 200) for left in (0, 200, 400)])
    pixels = torch.cat([crops, F.interpolate(photos, 224, mode="bilinear", antialias=True)])
    name = "microsoft/resnet-50"
    model = AutoModelForImageClassification.from_pretrained(name)
    assert changes(name, model, {"pixel_values": pixels}).probability_gap < LARGEST_GAP


def test_time_to_convert(results):
    name = "openai-community/gpt2"
    model = AutoModelForCausalLM.from_pretrained(name)
    calibration, _ = text_halves(AutoTokenizer.from_pretrained(name))
    for case, batches in {"no calibration": None, "2,048 tokens": [{"input_ids": calibration}]}.items():
        fresh, start = copy.deepcopy(model), time.perf_counter()
        tk.hf.convert(fresh, calibration=batches)
        results("Converting GPT-2", case, {"figures": {"seconds": time.perf_counter() - start}})
