"""`tk.hf.convert` keeps what a model gives, in every kind of model, against a copy that is not converted."""

import copy
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tversky_kernels as tk

transformers = pytest.importorskip("transformers")

from tests.test_hf import GPT2, LLAMA, VOCABULARY, ties, tiny, tokens  # noqa: E402

SPECIAL = {"decoder_start_token_id": 1, "bos_token_id": 1, "eos_token_id": 2}
TWO_STACKS = SPECIAL | {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
TWO_STACKS |= {"decoder_attention_heads": 2, "num_hidden_layers": 1}
SETTINGS = {
    "BertForMaskedLM": {},
    "DistilBertForMaskedLM": {},
    "BartForConditionalGeneration": TWO_STACKS,
    "T5ForConditionalGeneration": SPECIAL | {"d_ff": 8, "num_decoder_layers": 1},
    "WhisperForConditionalGeneration": TWO_STACKS | {"max_source_positions": 10, "begin_suppress_tokens": None},
    "Gemma2ForCausalLM": {"final_logit_softcapping": 0.1},
    "MixtralForCausalLM": {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 1.0},
    "ResNetForImageClassification": {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "Dinov2ForImageClassification": {"patch_size": 8},
    "DistilBertForSequenceClassification": {"num_labels": 16},
    "BertForQuestionAnswering": {"num_labels": 2},
    "BertForMultipleChoice": {},
}


@pytest.fixture(autouse=True)
def no_kernels_to_compile():
    with tk.use_backend("torch"):
        yield


def built(name):
    """An RMSNorm leaves no direction unused, so one of its gains is 0: a trained model has a weak direction too."""
    model = tiny(name, **SETTINGS.get(name, {})).eval()
    for module in model.modules():
        if type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")):
            module.weight.data[0] = -1 if "Gemma" in name else 0
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.normal_(module.bias, std=0.02)
    return model


def batch_for(name):
    x = tokens()
    if "Image" in name:
        return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.arange(3)}
    if "Whisper" in name:
        return {"input_features": torch.randn(3, 80, 20), "labels": x}
    if "Question" in name:
        return {"input_ids": x, "start_positions": torch.arange(3), "end_positions": torch.arange(3)}
    if "Choice" in name:
        return {"input_ids": x[None], "labels": torch.tensor([1])}
    return {"input_ids": x, "labels": torch.arange(3) if "Sequence" in name else x}


def assert_same_outputs(model, other, batch, tolerance=1e-4):
    ours, theirs = ({name: x for name, x in m(**batch).items() if torch.is_tensor(x)} for m in (model, other))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def head_of(model):
    return model.get_submodule(model.config.tversky["head_path"])


@pytest.mark.parametrize("name", SETTINGS)
def test_every_kind_keeps_its_outputs_and_its_loss_and_reloads(name, tmp_path):
    linear, batch = built(name), batch_for(name)
    model = tk.hf.convert(copy.deepcopy(linear))
    assert isinstance(head_of(model), tk.TverskyProjection)
    assert_same_outputs(model, linear, batch)
    model(**batch).loss.backward()
    assert head_of(model).features.grad.any()

    model.tie_weights()
    model.save_pretrained(tmp_path)
    for other in tk.hf.load(tmp_path), copy.deepcopy(model):
        assert (type(other), ties(other)) == (type(model), ties(model))
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
        # Loaded weights are mapped from the file, and a product's last bit depends on their alignment.
        assert_same_outputs(other, model, batch, tolerance=1e-6)
    with pytest.raises(Exception, match=r"Load it with tversky_kernels\.hf\.load"):
        type(linear).from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(linear).from_pretrained(tmp_path, config=linear.config)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("tie", [False, True])
def test_other_ties_survive_resizing_and_saving(name, tie, tmp_path):
    linear = built(name)
    model = tk.hf.convert(copy.deepcopy(linear), tie_prototypes=tie)
    model.resize_token_embeddings(VOCABULARY + 3)
    model.save_pretrained(tmp_path)
    loaded, prototypes = tk.hf.load(tmp_path), model.config.tversky["head_path"] + ".weight"
    assert_same_outputs(loaded, model, batch_for(name), tolerance=0)
    expected = ties(linear) | ({} if tie else {prototypes: prototypes})
    assert ties(loaded).items() >= expected.items()
    assert head_of(loaded).out_features == VOCABULARY + 3


@pytest.mark.parametrize(
    ("problem", "labels", "features"),
    [
        ("regression", torch.ones(3, 3), 12),
        ("multi_label_classification", torch.eye(3), 12),
        (None, torch.eye(3), 12),
        ("single_label_classification", torch.arange(3), 6),
    ],
)
def test_only_a_single_label_classifier_may_move_its_logits(problem, labels, features):
    linear = tiny("BertForSequenceClassification", problem_type=problem).eval()
    model = tk.hf.convert(copy.deepcopy(linear))
    assert model.classifier.num_features == features
    assert_same_outputs(model, linear, {"input_ids": tokens(), "labels": labels})


@pytest.mark.parametrize("name", [GPT2, LLAMA, "T5ForConditionalGeneration"])
def test_generation_with_a_repetition_penalty_is_kept(name):
    linear, prompt = built(name), tokens()
    options = {"max_new_tokens": 8, "repetition_penalty": 1.5, "output_scores": True, "return_dict_in_generate": True}
    ours, theirs = (model.generate(prompt, **options) for model in (tk.hf.convert(copy.deepcopy(linear)), linear))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=1e-4, atol=1e-4)


def test_a_family_that_copies_llama_gets_the_fused_loss():
    linear, x = tiny("Starcoder2ForCausalLM").eval(), tokens()
    output = tk.hf.convert(copy.deepcopy(linear))(x, labels=x)
    assert output.logits is None
    torch.testing.assert_close(output.loss, linear(x, labels=x).loss)


def test_conversion_is_repeatable_and_reports_its_agreement(caplog):
    linear = built(GPT2).train()
    linear.transformer.h[0].eval()
    with caplog.at_level(logging.INFO, "tversky_kernels"):
        first, second = (tk.hf.convert(copy.deepcopy(linear)) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert [module.training for module in first.modules()] == [module.training for module in linear.modules()]
    assert first.agreement.error < 1e-4 and first.agreement.same_top == 1
    assert str(first.agreement) in caplog.text
    with pytest.warns(UserWarning, match="does not match"):
        assert tk.hf.convert(linear, 12).agreement.error > 0.3


def test_calibration_is_used_without_its_padding():
    """Twelve tokens span few directions of the embedding, and this model gives the head nothing else."""
    linear = tiny(LLAMA, num_hidden_layers=0).eval()
    x = torch.randint(1, 13, (40, 8))
    padded = {"input_ids": torch.cat([x, tokens(40)], 1), "attention_mask": (torch.arange(15) < 8).expand(40, 15)}
    for calibration in padded, iter([padded]):
        model = tk.hf.convert(copy.deepcopy(linear), calibration=calibration)
        assert_same_outputs(model, linear, {"input_ids": x})


@pytest.mark.parametrize(
    "options",
    [{"init": "scaled"}, {"tie_prototypes": True}, {"feed_forward": True}, {"beta": 0.5}, {"model": "ratio"}],
    ids=str,
)
def test_settings_for_another_model_start_fresh(options):
    model = tk.hf.convert(tiny(GPT2), **options)
    assert (model.agreement, model.lm_head.num_features, model.lm_head.beta.item()) == (None, 128, 0.5)


class Capped(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, labels=None, **keywords):
        output = super().forward(input_ids, **keywords)
        output.logits = output.logits.tanh()
        if labels is not None:
            output["loss"] = F.cross_entropy(output.logits.transpose(1, 2), labels)
        return output


class TwoHeads(transformers.BertPreTrainedModel):
    def __init__(self, config, topics=5):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.topic, self.mood = nn.Linear(config.hidden_size, topics), nn.Linear(config.hidden_size, 2)
        self.post_init()

    def forward(self, input_ids):
        pooled = self.bert(input_ids).pooler_output
        return {"topic": self.topic(pooled), "mood": F.linear(pooled, self.mood.weight)}


def test_a_subclass_keeps_its_own_forward(tmp_path):
    linear, x = Capped(tiny(GPT2).config).eval(), tokens()
    model = tk.hf.convert(copy.deepcopy(linear))
    assert_same_outputs(model, linear, {"input_ids": x, "labels": x})
    model.save_pretrained(tmp_path)
    for other in tk.hf.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert isinstance(other, Capped)
        assert_same_outputs(other, model, {"input_ids": x, "labels": x}, tolerance=0)


def test_a_head_is_named_and_a_class_that_moved_is_passed(tmp_path):
    linear, batch = TwoHeads(tiny("BertModel").config, topics=4).eval(), {"input_ids": tokens()}
    with pytest.raises(TypeError, match=r"several layers.*topic, mood"):
        tk.hf.convert(linear)
    with pytest.raises(ValueError, match="without calling its head"):
        tk.hf.convert(linear, head="mood")
    tk.hf.convert(copy.deepcopy(linear), head="topic").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(__name__, "elsewhere"))
    with pytest.raises(ValueError, match=r"elsewhere\.TwoHeads.*model_class="):
        tk.hf.load(tmp_path)
    assert_same_outputs(tk.hf.load(tmp_path, model_class=TwoHeads, topics=4), linear, batch)


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("text-generation", GPT2, {"max_new_tokens": 4, "do_sample": False}),
        ("fill-mask", "BertForMaskedLM", {"top_k": 1}),
        ("text-classification", "BertForSequenceClassification", {}),
    ],
)
def test_a_pipeline_logs_no_error(task, name, options, caplog, monkeypatch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(VOCABULARY - 5))]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    linear = built(name)
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    (ours,), (theirs,) = (
        transformers.pipeline(task, model, tokenizer=tokenizer, device="cpu")("1 [MASK] 3", **options)
        for model in (tk.hf.convert(copy.deepcopy(linear)), linear)
    )
    assert ours.pop("score", 0) == pytest.approx(theirs.pop("score", 0), rel=1e-4)
    assert ours == theirs
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
