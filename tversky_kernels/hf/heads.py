"""Finding the modules to replace in a `transformers` model."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tversky_kernels.matching.agreement import Keep

# Where the backbone keeps its blocks, in the families whose `mlp` is a plain map from the width to itself.
BLOCKS = {"gpt2": "h"} | dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), "layers")


def path_of(model: nn.Module, module: nn.Module | None) -> str | None:
    return next((path for path, candidate in model.named_modules() if candidate is module), None)


def head_path(model: PreTrainedModel, named: str | None) -> str:
    """The path of the linear head: the one that is named, or else the one that gives the model's outputs."""
    path = _find_head(model) if named is None else named
    head = dict(model.named_modules()).get(path)
    if head is None:
        raise ValueError(f"{type(model).__name__} has no module {path!r}. {_choices(model)}")
    if type(head) is not nn.Linear:
        raise TypeError(f"{path} must be an nn.Linear; got {type(head).__name__}. {_choices(model)}")
    if type(head.weight) is not nn.Parameter or (head.weight.is_meta and hasattr(head, "_hf_hook")):
        raise ValueError(f"the weight of {path} is offloaded, sharded or computed by a hook: convert the model first")
    return path


def _find_head(model: PreTrainedModel) -> str:
    if path := path_of(model, model.get_output_embeddings()):
        return path
    candidates, labels = _outer_layers(model), getattr(model.config, "num_labels", None)
    clues: list[Callable[[str, nn.Linear], bool]] = [
        lambda _, layer: layer.out_features == labels,
        lambda _, layer: layer.out_features != layer.in_features,
        lambda path, _: path.endswith("classifier") and not path.endswith("pre_classifier"),
    ]
    for clue in clues:
        candidates = {path: layer for path, layer in candidates.items() if clue(path, layer)} or candidates
    if len(candidates) != 1:
        found = "several layers that could be its head" if candidates else "no linear head"
        raise TypeError(f"{type(model).__name__} has {found}. {_choices(model)}")
    return next(iter(candidates))


def _outer_layers(model: PreTrainedModel) -> dict[str, nn.Linear]:
    """The linear layers outside every backbone. A bare backbone has none."""
    backbones: list[nn.Module] = [
        module for module in model.modules() if isinstance(module, PreTrainedModel) and module is not model
    ]
    if model.base_model is not model or (model.base_model_prefix and type(model).__name__.endswith("Model")):
        backbones.append(model.base_model)
    inner = {module for backbone in backbones for module in backbone.modules()}
    return {path: m for path, m in model.named_modules() if isinstance(m, nn.Linear) and m not in inner}


def _choices(model: PreTrainedModel) -> str:
    paths = list(_outer_layers(model))
    return "Name an nn.Linear with head=" + (f", such as one of {', '.join(paths)}" if paths else "")


def blocks_path(model: PreTrainedModel) -> str:
    if model.config.model_type not in BLOCKS:
        raise ValueError(
            f"feed_forward=True is for GPT-2 and the Llama family; in {type(model).__name__} only the head is replaced"
        )
    return str(path_of(model, model.base_model.get_submodule(BLOCKS[model.config.model_type])))


def embedding_name(model: Any, head: nn.Linear) -> str:
    """The name of the token embedding's weight, which is to serve as the prototypes."""
    if model.get_output_embeddings() is not head:
        raise ValueError(
            f"tie_prototypes=True needs a language model; the classes of {type(model).__name__} are not tokens"
        )
    embedding = model.get_input_embeddings().weight
    if embedding.shape != head.weight.shape:
        raise ValueError(
            f"tie_prototypes=True needs an embedding of the head's shape, {list(head.weight.shape)}; "
            f"got {list(embedding.shape)}"
        )
    return next(name for name, parameter in model.named_parameters() if parameter is embedding)


def what_to_keep(model: PreTrainedModel, head: nn.Linear) -> Keep:
    """A classifier with no stated problem type may yet be a regression or multi-label one, so it keeps its logits."""
    config = model.config
    single_label = config.problem_type == "single_label_classification" and head.out_features == config.num_labels
    return "softmax" if single_label and head is not model.get_output_embeddings() else "logits"
