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

PARAGRAPHS = list(dict.fromkeys("\n".join(topics.values()).split("\n\n")))
WINDOWS, WINDOW = 16, 128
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
    return model(tokens, labels=tokens, skip_logits=True).loss.exp().item()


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


def probability_gap(name, model, inputs):
    before = model(**inputs)[0].softmax(-1)
    gap = (tk.hf.convert(model)(**inputs)[0].softmax(-1) - before).abs().max().item()
    print(f"\n{name}, K = {model.config.tversky['head']['num_features']}: probabilities within {gap:.2g}")
    return gap


@pytest.mark.parametrize(
    ("name", "auto_class", "target"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", AutoModelForSequenceClassification, 0.01),
        ("distilbert/distilbert-base-cased-distilled-squad", AutoModelForQuestionAnswering, 0.01),
        ("distilbert/distilbert-base-uncased", AutoModelForMaskedLM, 1.0),
        ("google-t5/t5-small", AutoModelForSeq2SeqLM, 1.0),
    ],
)
def test_text_probabilities(name, auto_class, target):
    model, tokenizer = auto_class.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(sentences(32), max_length=24, truncation=True, padding=True, return_tensors="pt")
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(inputs.input_ids)
    assert probability_gap(name, model, inputs) < target


@pytest.mark.parametrize(("name", "target"), [("microsoft/resnet-50", 0.01), ("google/vit-base-patch16-224", 1.0)])
def test_image_probabilities(name, target):
    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 127.5 - 1
    crops = torch.cat([photos[..., top : top + 224, left : left + 224] for top in (0, 200) for left in (0, 200, 400)])
    pixels = torch.cat([crops, F.interpolate(photos, 224, mode="bilinear", antialias=True)])
    model = AutoModelForImageClassification.from_pretrained(name)
    assert probability_gap(name, model, {"pixel_values": pixels}) < target


def test_time_to_convert(results):
    name = "openai-community/gpt2"
    model, (calibration, _) = (
        AutoModelForCausalLM.from_pretrained(name),
        text_halves(AutoTokenizer.from_pretrained(name)),
    )
    for case, batches in {"no calibration": None, "2,048 tokens": [{"input_ids": calibration}]}.items():
        fresh, start = copy.deepcopy(model), time.perf_counter()
        tk.hf.convert(fresh, calibration=batches)
        results("Converting GPT-2", case, {"figures": {"seconds": time.perf_counter() - start}})
