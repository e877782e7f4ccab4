"""`tk.hf` on tiny random models, against transformers' own forward and loss on the same weights."""

import copy
import json
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import prune

import reference
import tversky_kernels as tk

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

VOCABULARY, FEATURES = 37, 12
GPT2, LLAMA = "GPT2LMHeadModel", "LlamaForCausalLM"
FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
CAUSAL = [GPT2, *(family + "ForCausalLM" for family in FAMILIES)]
WITH_BLOCKS = CAUSAL + [
    f"{name}For{task}Classification" for name in ("GPT2", *FAMILIES) for task in ("Sequence", "Token")
]
ENCODERS = [
    f"{name}For{task}Classification" for name in ("Bert", "DistilBert", "Roberta") for task in ("Sequence", "Token")
]
EVERYTHING = {"feed_forward": True, "share_features": True, "tie_prototypes": True}


def tiny(name, **settings):
    model_class = getattr(transformers, name)
    config = model_class.config_class()
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 8, "hidden_dim": 8, "head_dim": 8, "image_size": 16, "vocab_size": VOCABULARY}
    sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": None, "eos_token_id": None}
    known = {key: value for key, value in sizes.items() if hasattr(config, key)}
    return model_class(model_class.config_class(**known | {"num_labels": 3, "pad_token_id": 0} | settings))


def converted(name, **options):
    """With fresh layers, whose results owe nothing to the linear head."""
    return tk.hf.convert(tiny(name), FEATURES, init="scaled", **options)


def tokens(rows=3):
    return torch.randint(1, VOCABULARY, (rows, 7))


def inputs_for(name):
    return torch.randn(3, 3, 16, 16) if "Image" in name else tokens()


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def ties(model):
    """For each name, the first name of the same parameter."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    return {name: first[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}


def assert_same_model(model, other, x):
    assert type(other) is type(model)
    assert ties(other) == ties(model)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(other.eval()(x).logits, model.eval()(x).logits)


@pytest.mark.parametrize("name", CAUSAL)
def test_labels_give_the_loss_and_gradients_of_the_logits(name):
    model, x = converted(name, **EVERYTHING, bias=True).double(), tokens()
    labels = x.masked_fill(x % 4 == 0, -100)
    fused = model(x, labels=labels)
    plain = F.cross_entropy(model(x).logits[:, :-1].transpose(1, 2), labels[:, 1:])
    assert fused.logits is None
    torch.testing.assert_close(fused.loss, plain)
    torch.testing.assert_close(gradients(model, fused.loss), gradients(model, plain))


def test_logits_are_the_references_scores():
    model, x = converted(GPT2, intersection="min", scale=0.5).double(), tokens()
    head, hidden = model.lm_head, model.transformer(x).last_hidden_state
    expected = 0.5 * reference.similarity(hidden, head.weight, head.features, intersection="min")
    torch.testing.assert_close(model(x).logits, expected)


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": torch.arange(21).view(3, 7)},
        {"shift_labels": torch.arange(6).view(3, 2), "logits_to_keep": 2},
        {"ignore_index": 5},
        {"attention_mask": torch.ones(3, 7).triu()},
        {"return_dict": False},
    ],
    ids="+".join,
)
def test_keywords_mean_what_they_do_in_transformers(keywords):
    model, x = converted(LLAMA), tokens().index_fill(1, torch.tensor(2), 5)
    fused, plain = (model(x, labels=x, skip_logits=skip, **keywords) for skip in (True, False))
    assert isinstance(fused, tuple) == isinstance(plain, tuple)
    torch.testing.assert_close(fused[0], plain[0])


def test_other_outputs_and_positional_labels_are_kept():
    model, x = converted(LLAMA), tokens()
    output = model(x, None, None, None, None, x, output_hidden_states=True)
    assert output.logits is None
    torch.testing.assert_close(output.loss, model(x, labels=x).loss)
    torch.testing.assert_close(output.hidden_states, model(x, output_hidden_states=True).hidden_states)


def test_evaluation_and_a_custom_loss_get_logits():
    model, x = converted(GPT2).eval(), tokens()
    assert model(x, labels=x).logits is None
    with torch.no_grad():
        assert model(x, labels=x).logits.shape == (3, 7, VOCABULARY)
        assert model(x, labels=x, skip_logits=True).logits is None
    model.loss_function = lambda logits, labels, **_: logits.sum()
    assert model(x, labels=x).loss == model(x).logits.sum()


@pytest.mark.parametrize("name", [GPT2, LLAMA])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_loss_is_float32_in_bfloat16(name, autocast):
    dtype, x = torch.float32 if autocast else torch.bfloat16, tokens()
    model = tk.hf.convert(tiny(name).to(dtype), FEATURES, **EVERYTHING)
    with torch.autocast("cpu", enabled=autocast):
        loss, plain = model(x, labels=x).loss, model(x, labels=x, skip_logits=False)
    assert loss.dtype == torch.float32
    assert loss != loss.bfloat16()
    # Only the plain loss rounds its logits, and a loss moves by at most twice the largest such change.
    assert abs(loss - plain.loss) <= torch.finfo(torch.bfloat16).eps * plain.logits.abs().max()
    assert all(grad.dtype == dtype and grad.isfinite().all() for grad in gradients(model, loss))


def test_gradient_checkpointing_changes_nothing():
    model, x = converted(GPT2, **EVERYTHING), tokens()
    expected = gradients(model, model(x, labels=x).loss)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model, model(x, labels=x).loss), expected)


def test_the_fused_loss_compiles_whole():
    model, x = converted(LLAMA, **EVERYTHING), tokens()
    loss = torch.compile(model, fullgraph=True, backend="eager")(x, labels=x).loss
    torch.testing.assert_close(gradients(model, loss), gradients(model, model(x, labels=x).loss))


@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_generate_projects_once_a_call_and_is_never_stale(name, monkeypatch):
    model, prompt = converted(name, feed_forward=True).double().eval(), tokens()
    seen, similarity = [], tk.functional.similarity
    monkeypatch.setattr(tk.functional, "similarity", lambda a, b, *r, **k: seen.append(b) or similarity(a, b, *r, **k))
    for _ in range(2):
        seen.clear()
        output = model.generate(prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        assert len(seen) == 3 * 4
        assert len(set(seen)) == 3
        assert all(isinstance(b, tk.Prepared) for b in seen)
        torch.testing.assert_close(torch.stack(output.logits, 1), model(output.sequences).logits[:, -5:-1].float())
        model.lm_head.weight.data.normal_()


def assert_generates_from_the_logits_of_forward(model, prompt):
    output = model.generate(input_ids=prompt, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    torch.testing.assert_close(torch.stack(output.logits, 1), model(output.sequences).logits[:, -3:-1])


def test_overlapping_generate_calls_leave_no_trace():
    """The first call starts, then the second; the first ends, then the second."""
    model, x = converted(GPT2).eval(), tokens()
    untouched, expected = copy.deepcopy(model), model.generate(x, max_new_tokens=2)

    def generate(started, may_end):
        def pause(_, scores):
            started.set()
            assert may_end.wait(60)
            return scores

        return model.generate(x, max_new_tokens=2, logits_processor=[pause])

    first_started, second_started, first_ended = Event(), Event(), Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(generate, first_started, second_started)
        first.add_done_callback(lambda _: first_ended.set())
        assert first_started.wait(60)
        second = pool.submit(generate, second_started, first_ended)
        assert torch.equal(first.result(), expected) and torch.equal(second.result(), expected)
        for each in model, untouched:
            each.lm_head.weight.data.neg_()
        torch.testing.assert_close(pool.submit(model, x).result().logits, untouched(x).logits)
    torch.testing.assert_close(*(gradients(each, each(x, labels=x).loss) for each in (model, untouched)))


@pytest.mark.parametrize("pruned", ["weight", "features"])
def test_generate_follows_a_pruning_hook(pruned):
    model, x = converted(GPT2).eval(), tokens()
    prune.l1_unstructured(model.lm_head, pruned, amount=0.5)
    # As an optimizer's step does. The pruned tensor is stale until the hook next runs.
    model.lm_head.get_parameter(f"{pruned}_orig").data.normal_(std=0.25)
    assert_generates_from_the_logits_of_forward(model, x)


@pytest.mark.parametrize("name", [*WITH_BLOCKS, *ENCODERS, "ViTForImageClassification"])
def test_every_class_trains_reloads_and_refuses_a_plain_load(name, tmp_path):
    model, x = converted(name, feed_forward=name in WITH_BLOCKS, share_features=True), inputs_for(name)
    labels = x if name in CAUSAL else x % 3 if "Token" in name else torch.arange(3)
    model(x, labels=labels).loss.backward()
    assert model.get_submodule(model.config.tversky["head_path"]).features.grad.any()
    model.save_pretrained(tmp_path)
    assert_same_model(model, tk.hf.load(tmp_path), x)
    with pytest.raises(Exception, match=r"Load it with tversky_kernels\.hf\.load"):
        getattr(transformers, name).from_pretrained(tmp_path, dtype=torch.float32, ignore_mismatched_sizes=True)
    with pytest.raises(ValueError, match="model type `tversky_kernels`"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", [GPT2, LLAMA])
@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("tie", [False, True])
def test_sharing_and_tying_survive(name, share, tie, tmp_path):
    model = tk.hf.convert(tiny(name).bfloat16(), FEATURES, feed_forward=True, share_features=share, tie_prototypes=tie)
    model.tie_weights()
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tie
    assert sum(name.endswith("features") for name, _ in model.named_parameters()) == (1 if share else 3)
    model.save_pretrained(tmp_path / "first", max_shard_size="4KB")
    tk.hf.load(tmp_path / "first").save_pretrained(tmp_path / "second")
    for other in tk.hf.load(tmp_path / "second"), copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert ties(other) == ties(model)
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_every_option_is_saved(tmp_path):
    options = {"intersection": "min", "difference": "subtractmatch", "model": "ratio", "normalize": True}
    options |= {"smoothing": 0.5, "scale": 3.0, "straight_through": True, "signed": True, "bias": True}
    options |= {"init": "uniform", "theta": 2.0, "alpha": -0.125, "beta": 0.25, "num_features": FEATURES}
    model = tk.hf.convert(tiny(GPT2), feed_forward=True, **options)
    model.lm_head.scale = 5.0
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["tversky"]
    assert (saved["format_version"], saved["head"]) == (2, options | {"scale": 5.0})
    assert saved["feed_forward"] == [options] * 2
    assert converted(GPT2).config.tversky["head"].keys() == options.keys()
    assert_same_model(model, tk.hf.load(tmp_path), tokens())


def test_load_takes_the_keywords_of_from_pretrained(tmp_path):
    model, x = converted(GPT2, **EVERYTHING).eval(), tokens()
    model.save_pretrained(tmp_path / "inner")
    loaded = tk.hf.load(tmp_path, subfolder="inner", dtype=torch.float64, attn_implementation="eager", use_cache=False)
    assert (loaded.lm_head.theta.dtype, loaded.config.use_cache) == (torch.float64, False)
    device_map = {"transformer": "cpu", "lm_head": "disk"}
    converted(GPT2).save_pretrained(tmp_path)
    offloaded = tk.hf.load(tmp_path, device_map=device_map, offload_folder=tmp_path / "disk")
    assert torch.equal(offloaded.generate(x, max_new_tokens=3), tk.hf.load(tmp_path).generate(x, max_new_tokens=3))


def test_load_refuses_what_it_cannot_rebuild(tmp_path):
    tiny(GPT2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no Tversky layers"):
        tk.hf.load(tmp_path)
    converted(GPT2).save_pretrained(tmp_path)
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    save_file({key: value.clone() for key, value in load_file(weights).items() if key != "lm_head.features"}, weights)
    with pytest.raises(ValueError, match=r"missing_keys.*lm_head\.features"):
        tk.hf.load(tmp_path)
    config.write_text(config.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(ValueError, match="format version 3"):
        tk.hf.load(tmp_path)


def test_a_tokenizer_loads_from_the_same_folder(tmp_path):
    transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1}, merges=[]).save_pretrained(tmp_path)
    converted(GPT2).save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("ba").input_ids == [1, 0]


def test_a_new_process_imports_transformers_only_to_unpickle():
    model = converted(GPT2, **EVERYTHING)
    script = """import pickle, sys, tversky_kernels
assert not {"transformers", "torch.distributed.tensor"} & set(sys.modules)
print(type(pickle.load(sys.stdin.buffer)).__qualname__)"""
    result = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(model), capture_output=True)
    assert result.stdout.strip() == b"TverskyGPT2LMHeadModel", result.stderr.decode()


@pytest.mark.parametrize("tie", [False, True])
@pytest.mark.parametrize("size", [30, 45])
def test_resizing_keeps_the_old_tokens_scores(tie, size, tmp_path):
    model, x = converted(GPT2, **EVERYTHING | {"tie_prototypes": tie}, bias=True), tokens() % 30
    torch.nn.init.normal_(model.lm_head.bias)
    before, layout = model(x).logits, ties(model)
    model.resize_token_embeddings(size)
    assert model(x).logits.shape[-1] == model.lm_head.out_features == size
    assert ties(model) == layout
    torch.testing.assert_close(model(x).logits[..., :30], before[..., :30])
    model.save_pretrained(tmp_path)
    assert_same_model(model, tk.hf.load(tmp_path), x)


def test_a_model_that_shares_the_config_is_left_alone(tmp_path):
    linear = tiny(GPT2)
    model = tk.hf.convert(type(linear)(linear.config))
    assert model.transformer.config is model.config
    linear.save_pretrained(tmp_path)
    assert_same_model(linear, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens())


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("GPT2Model", {}, TypeError, "GPT2Model has no linear head"),
        ("BertModel", {}, TypeError, "BertModel has no linear head"),
        (GPT2, {"head": "head"}, ValueError, "no module 'head'.*one of lm_head"),
        (GPT2, {"head": "transformer"}, TypeError, "must be an nn.Linear"),
        (GPT2, {"keep": "top"}, ValueError, "keep must be"),
        (GPT2, {"calibration": []}, ValueError, "no batch"),
        (GPT2, {"calibration": ["a text"]}, TypeError, "dicts of the model's keywords"),
        (GPT2, {"calibration": [{}], "tie_prototypes": True}, ValueError, "with tie_prototypes, the head starts fresh"),
        ("BertForSequenceClassification", {"feed_forward": True}, ValueError, "only the head"),
        ("GPT2ForSequenceClassification", {"tie_prototypes": True}, ValueError, "needs a language model"),
        (GPT2, {"intersection": "union"}, ValueError, "intersection must be"),
        (GPT2, {"tie": True}, TypeError, "tie"),
    ],
)
def test_a_refused_model_is_unchanged(name, options, error, message):
    model = tiny(name)
    before = repr(model), model.config.to_dict()
    with pytest.raises(error, match=message):
        tk.hf.convert(model, FEATURES, **options)
    assert (repr(model), model.config.to_dict()) == before


def test_converting_twice_is_refused():
    with pytest.raises(ValueError, match="already converted"):
        tk.hf.convert(converted(GPT2), FEATURES)


@pytest.mark.parametrize("untied", ["lm_head", "transformer.h.0.mlp.projection"])
def test_a_bank_that_was_untied_stays_so(untied, tmp_path):
    model, x = converted(GPT2, **EVERYTHING), tokens()
    layer = model.get_submodule(untied)
    layer.features = torch.nn.Parameter(layer.features + 1)
    model.save_pretrained(tmp_path)
    loaded = tk.hf.load(tmp_path)
    loaded.double().float().tie_weights()
    assert sum(name.endswith("features") for name, _ in loaded.named_parameters()) == 2
    assert_same_model(model, loaded, x)


def test_ties_that_were_made_or_undone_by_hand_are_saved(tmp_path):
    model = converted(GPT2, feed_forward=True, tie_prototypes=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    model.transformer.h[1].mlp.projection.theta = model.lm_head.theta
    model.save_pretrained(tmp_path)
    assert_same_model(model, tk.hf.load(tmp_path), tokens())


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["head", "everything"])
@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_a_model_converted_on_meta_is_drawn_by_init_weights(name, options):
    with torch.device("meta"):
        model = tk.hf.convert(tiny(name), 256, bias=True, **options)
    expected = tk.hf.convert(tiny(name), 256, bias=True, init="scaled", **options)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    model.init_weights()
    assert ties(model) == ties(expected)
    for got, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(got.square().mean(), wanted.square().mean(), rtol=0.5, atol=0)


def test_init_weights_leaves_a_matched_or_loaded_head_alone(tmp_path):
    model, x = tk.hf.convert(tiny(GPT2)), tokens()
    model.save_pretrained(tmp_path)
    loaded, before = tk.hf.load(tmp_path), copy.deepcopy(model)
    for other in model, loaded:
        other.init_weights()
        assert_same_model(before, other, x)


def test_a_bank_that_sharding_has_split_is_an_error(monkeypatch):
    model, x = converted(GPT2, **EVERYTHING), tokens()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback interface
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model.transformer.h[0], mesh=init_device_mesh("cpu", (1,)))
        for use in lambda: model(x), model.tie_weights, model.init_weights:
            with pytest.raises(RuntimeError, match=r"h\.0\.mlp\.projection\.features and lm_head\.features were one"):
                use()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("tie", [False, True])
def test_a_loader_that_ignores_the_config_is_stopped_by_the_weights(tie, tmp_path):
    plain, x = tiny(GPT2), tokens(4)
    trainer_for(converted(GPT2, tie_prototypes=tie), x, tmp_path, max_steps=1, save_strategy="steps").train()
    with pytest.raises(RuntimeError, match="mismatch"):
        type(plain).from_pretrained(tmp_path / "checkpoint-1", config=plain.config)
    with pytest.raises(RuntimeError, match=r"size mismatch for lm_head\.weight"):
        trainer_for(plain, x, tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("tie", [False, True])
def test_an_offloaded_model_runs_and_saves(tie, tmp_path):
    model, x = converted(GPT2, tie_prototypes=tie).eval(), tokens()
    model.save_pretrained(tmp_path / "first")
    device_map = {f"transformer.{part}": "cpu" for part in ("wpe", "drop", "h", "ln_f")}
    device_map |= {"transformer.wte": "disk", "lm_head": "disk"}
    offloaded = tk.hf.load(tmp_path / "first", device_map=device_map, offload_folder=tmp_path / "disk")
    assert torch.equal(offloaded(x).logits, model(x).logits)
    offloaded.save_pretrained(tmp_path / "second")
    assert_same_model(model, tk.hf.load(tmp_path / "second"), x)


def test_a_hook_on_the_head_sees_the_logits():
    model, x = converted(GPT2), tokens()
    model.lm_head.register_forward_hook(lambda _, args, logits: logits.tanh())
    expected = F.cross_entropy(model(x).logits[:, :-1].transpose(1, 2), x[:, 1:])
    torch.testing.assert_close(model(x, labels=x, skip_logits=True).loss, expected)


def trainer_for(model, x, folder, **arguments):
    # Rows count different numbers of tokens, so that a mean of means would differ from the mean.
    rows = [{"input_ids": row, "labels": row.masked_fill(torch.arange(7) < i, -100)} for i, row in enumerate(x)]
    defaults = {"max_steps": 4, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "use_cpu": True}
    settings = transformers.TrainingArguments(folder, disable_tqdm=True, **defaults | arguments)
    return transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_trainer_accumulates_and_resumes(name, tmp_path):
    start, x = converted(name, **EVERYTHING).double(), tokens(4)
    whole, accumulated, resumed = (copy.deepcopy(start) for _ in range(3))
    parts = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    trainer_for(whole, x, tmp_path, per_device_train_batch_size=4).train()
    trainer_for(accumulated, x, tmp_path, **parts, save_strategy="steps", save_steps=2).train()
    trainer_for(resumed, x, tmp_path, **parts).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert whole(x, labels=x).loss < start(x, labels=x).loss
    torch.testing.assert_close(accumulated.state_dict(), whole.state_dict())
    assert_same_model(accumulated, resumed, x)
    assert_same_model(accumulated, tk.hf.load(tmp_path / "checkpoint-4"), x)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainer_evaluates_and_predicts(smoothing, tmp_path):
    model, x = converted(GPT2), tokens(4)
    trainer = trainer_for(model, x, tmp_path, label_smoothing_factor=smoothing)
    result, logits = trainer.predict(trainer.eval_dataset), model(x).logits
    labels = torch.from_numpy(result.label_ids)
    expected = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=smoothing)
    torch.testing.assert_close(torch.from_numpy(result.predictions), logits)
    torch.testing.assert_close(torch.tensor(trainer.evaluate()["eval_loss"]), expected)
