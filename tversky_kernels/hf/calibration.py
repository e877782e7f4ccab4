"""Samples of what a model's head sees: from the user's batches, or from inputs that are made up for it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

Batch = Mapping[str, Any]

# Rows for each dimension of the head's input: what is made up, and what is read of the user's at most.
OWN_ROWS, MOST_ROWS = 3, 16
# A head with few outputs is matched without inputs, which then only measure it.
FEW_ROWS = 16
BATCH, MOST_BATCHES, LENGTH = 16, 4, 64


def head_inputs(model: PreTrainedModel, head: nn.Linear, calibration: Iterable[Batch] | Batch) -> Tensor:
    """[rows, d], without the rows of padding."""
    found: list[Tensor] = []
    with _watching(model, head) as seen:
        for batch in [calibration] if isinstance(calibration, Mapping) else calibration:
            if not isinstance(batch, Mapping):
                raise TypeError(
                    "calibration must hold dicts of the model's keywords, such as a tokenizer gives; "
                    f"got {type(batch).__name__}"
                )
            model(**{name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in batch.items()})
            mask = batch.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
            found += [_unpadded(x, mask) for x in _called(seen)]
            seen.clear()
            if sum(map(len, found)) >= MOST_ROWS * max(head.in_features, 256):
                break
    if not found:
        raise ValueError("calibration holds no batch")
    return torch.cat(found)


def own_head_inputs(model: PreTrainedModel, head: nn.Linear) -> Tensor | None:
    """[rows, d] from made-up inputs, the same at every call. None if the model cannot run on those."""
    is_tall = head.out_features > head.in_features
    wanted = OWN_ROWS * max(head.in_features, 128) if is_tall else FEW_ROWS
    # A language model's own text is far closer to real text than random tokens are.
    run: Callable[..., Any] = partial(_sample, model) if is_tall and model.can_generate() else model
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with _watching(model, head) as seen, torch.random.fork_rng(gpus):
        for generator in torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus):
            generator.manual_seed(0)
        try:
            for _ in range(MOST_BATCHES):
                run(**_made_up(model, rows=wanted))
                if sum(x.shape[:-1].numel() for x in seen) >= wanted:
                    break
        except Exception as error:
            # Any model may want inputs of its own kind, and says so in its own way.
            if is_tall:
                raise ValueError(
                    f"{type(model).__name__} does not run on made-up inputs: pass calibration, batches of its keywords"
                ) from error
            return None
        return torch.cat([_unpadded(x, None) for x in _called(seen)])


@contextmanager
def _watching(model: nn.Module, head: nn.Linear) -> Iterator[list[Tensor]]:
    modes = {module: module.training for module in model.modules()}
    seen: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.no_grad():
        try:
            for module in modes:
                module.training = False
            yield seen
        finally:
            for module, training in modes.items():
                module.training = training


def _called(seen: list[Tensor]) -> list[Tensor]:
    if not seen:
        raise ValueError(
            "the model ran without calling its head. Pass calibration that reaches it; "
            "a model that reads the head's weight itself cannot be converted"
        )
    return seen


def _unpadded(x: Tensor, mask: Any) -> Tensor:
    if isinstance(mask, Tensor) and mask.shape == x.shape[:-1]:
        return x[mask.to(x.device, torch.bool)]
    return x.reshape(-1, x.shape[-1])


def _sample(model: Any, **inputs: Tensor) -> None:
    prompt = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    new_tokens = inputs[prompt].shape[1] - 1
    # Some models generate by another route than they score a text, so one row goes that way.
    model(**{name: x[:1] for name, x in inputs.items()})
    inputs[prompt] = inputs[prompt][:, :1]
    if "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    # The plain loop, since a model's own `generate` may add a task to it.
    GenerationMixin.generate(
        model,
        **inputs,
        do_sample=True,
        num_beams=1,
        num_return_sequences=1,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        max_length=None,
        pad_token_id=0,
        decoder_start_token_id=model.generation_config.decoder_start_token_id or 0,
    )


def _made_up(model: Any, rows: int) -> dict[str, Tensor]:
    """A batch of noise. One of tokens holds about `rows` of them."""
    config, kind = model.config, model.main_input_name
    text = config.get_text_config(decoder=True)
    length = min(LENGTH, (getattr(text, "max_position_embeddings", None) or 2 * LENGTH) // 2)
    length = LENGTH if length < 2 else length  # some models write "no limit" as −1
    size = max(BATCH, -(-rows // (length - 1))) if kind == "input_ids" else BATCH
    sensor = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config

    if kind == "input_ids":
        x = torch.randint(model.get_input_embeddings().weight.shape[0], (size, length))
    elif kind == "pixel_values":
        side = getattr(sensor, "image_size", 224)
        x = F.interpolate(torch.randn(size, getattr(sensor, "num_channels", 3), 7, 7), side, mode="bilinear")
    elif kind == "input_features":
        x = torch.randn(size, sensor.num_mel_bins, 2 * sensor.max_source_positions) / 2
    elif kind == "input_values":
        x = torch.randn(size, 4000)
    else:
        raise NotImplementedError(f"{kind} cannot be made up")
    batch = {kind: x.to(model.device, model.dtype if x.is_floating_point() else None)}
    if config.is_encoder_decoder and model.can_generate():
        batch["decoder_input_ids"] = torch.randint(text.vocab_size, (size, length), device=model.device)
    return batch
