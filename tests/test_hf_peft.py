"""LoRA adapters of converted models, with the real PEFT."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F

import tversky_kernels as tk

peft = pytest.importorskip("peft")

from tests.test_hf import (  # noqa: E402
    EVERYTHING,
    GPT2,
    LLAMA,
    assert_generates_from_the_logits_of_forward,
    tiny,
    tokens,
    trainer_for,
)

CLASSIFIER = "BertForSequenceClassification"
# The model, the keywords of `convert`, and those of the adapter.
CASES = {
    "blocks": (GPT2, {}, {"task_type": "CAUSAL_LM"}),
    "whole head": (GPT2, EVERYTHING, {"task_type": "CAUSAL_LM", "modules_to_save": ["lm_head"]}),
    "prototypes": (LLAMA, {"init": "scaled"}, {"target_modules": [], "target_parameters": ["lm_head.weight"]}),
    "classifier": (CLASSIFIER, {}, {"task_type": "SEQ_CLS"}),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def base_in(folder, name, **options):
    """A converted model, which came from an unconverted one in `folder`/linear."""
    linear = tiny(name)
    linear.save_pretrained(folder / "linear")
    return tk.hf.convert(type(linear).from_pretrained(folder / "linear"), **options)


def adapted(base, **options):
    """As after some training."""
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options)).eval()
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_reloads_and_merges(case, tmp_path):
    name, conversion, adapter = CASES[case]
    base, x = base_in(tmp_path, name, **conversion), tokens()
    base.save_pretrained(tmp_path / "base")
    before = base(x).logits
    model = adapted(base, **adapter)
    expected = model(x).logits
    assert not torch.allclose(expected, before, atol=1e-4)
    model.save_pretrained(tmp_path / "adapter")
    loaded = tk.hf.load(tmp_path / "adapter")
    assert torch.equal(loaded(x).logits, expected)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(tk.hf.load(tmp_path / "merged")(x).logits, expected)


@pytest.mark.parametrize("case", ["whole head", "prototypes"])
def test_generate_and_the_fused_loss_follow_an_adapter_of_the_head(case):
    name, conversion, adapter = CASES[case]
    model, x = adapted(tk.hf.convert(tiny(name), **conversion), **adapter), tokens()
    assert_generates_from_the_logits_of_forward(model, x)
    expected = F.cross_entropy(model(x).logits[:, :-1].transpose(1, 2), x[:, 1:])
    torch.testing.assert_close(model(x, labels=x).loss, expected)


@pytest.mark.parametrize("case", ["blocks", "whole head"])
def test_trainer_checkpoints_and_resumes_an_adapter(case, tmp_path):
    name, conversion, adapter = CASES[case]
    base_in(tmp_path, name, **conversion).save_pretrained(tmp_path / "base")
    model, resumed, x = *(adapted(tk.hf.load(tmp_path / "base"), **adapter) for _ in range(2)), tokens(4)
    before = model(x, labels=x)
    assert before.logits is None
    trainer_for(model, x, tmp_path, save_strategy="steps", save_steps=2).train()
    trainer_for(resumed, x, tmp_path).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert model.eval()(x, labels=x).loss < before.loss
    for other in resumed.eval(), tk.hf.load(tmp_path / "checkpoint-4", is_trainable=True).eval():
        assert any(parameter.requires_grad for parameter in other.parameters())
        torch.testing.assert_close(other(x).logits, model(x).logits)


def test_an_adapter_never_names_the_unconverted_model(tmp_path):
    base, x = base_in(tmp_path, CLASSIFIER), tokens()
    model = adapted(copy.deepcopy(base), task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"] is None
    assert str(tmp_path / "linear") not in (tmp_path / "adapter" / "README.md").read_text()
    with pytest.raises(ValueError, match="names no base"):
        tk.hf.load(tmp_path / "adapter")
    assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(x).logits, model(x).logits)


def test_an_adapters_prototypes_are_never_read_as_a_linear_head(tmp_path):
    base = base_in(tmp_path, CLASSIFIER)
    base.save_pretrained(tmp_path / "base")
    adapted(base, task_type="SEQ_CLS").save_pretrained(tmp_path / "adapter")
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(tiny(CLASSIFIER), tmp_path / "adapter")
    with pytest.raises(RuntimeError, match="mismatch"):
        tiny(CLASSIFIER).load_adapter(str(tmp_path / "adapter"))
    with pytest.raises(ValueError, match="model type `tversky_kernels`"):
        peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter")


def test_the_adapter_methods_of_transformers_work_too(tmp_path):
    model, x = base_in(tmp_path, CLASSIFIER), tokens()
    model.save_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["classifier"]))
    model.classifier.weight.data += 1
    model.save_pretrained(tmp_path / "adapter")
    other = tk.hf.load(tmp_path / "base")
    other.load_adapter(str(tmp_path / "adapter"))
    for loaded in other, tk.hf.load(tmp_path / "adapter"):
        assert torch.equal(loaded(x).logits, model(x).logits)
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(tiny(CLASSIFIER), tmp_path / "adapter")


def test_a_model_with_an_adapter_is_converted_only_once_merged():
    model = adapted(tiny(GPT2), task_type="CAUSAL_LM")
    for wrapped in model, model.get_base_model():
        with pytest.raises(ValueError, match="has an adapter"):
            tk.hf.convert(wrapped)
    assert isinstance(tk.hf.convert(model.merge_and_unload()).lm_head, tk.TverskyProjection)
