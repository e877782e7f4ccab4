"""The config of a converted model. Its `tversky` entry, the recipe, says how to build the layers again.

The file is written so that `transformers` alone refuses it. Otherwise it would read the prototypes as a linear head.
"""

import dataclasses
import json
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from tversky_kernels.layers import TverskyProjection

if TYPE_CHECKING:
    Base = PreTrainedConfig
else:
    Base = object

FORMAT_VERSION = 2
PREFIX = "Tversky"

# The auto classes stop at the unknown model type. A named class only warns of that, but stops at a field of the
# wrong type and prints its value. Tokenizers and `Trainer` read the file as a generic config, which has no such field.
MODEL_TYPE = "tversky_kernels"
GUARD = "This checkpoint has Tversky layers. Load it with tversky_kernels.hf.load."


def describe(layer: TverskyProjection) -> dict[str, Any]:
    """Every keyword of the layer, so that no checkpoint depends on a default."""
    return {
        "num_features": layer.num_features,
        "bias": layer.bias is not None,
        "init": layer.init,
        **dict(zip(("theta", "alpha", "beta"), layer.starting_scalars, strict=True)),
        **layer.options(),
        "straight_through": layer.straight_through,
    }


def projection_paths(recipe: dict[str, Any]) -> list[str]:
    """The head's, and then each block's."""
    blocks = range(len(recipe["feed_forward"]))
    return [recipe["head_path"], *(f"{recipe['blocks_path']}.{index}.mlp.projection" for index in blocks)]


def recipe_of(saved: dict[str, Any]) -> dict[str, Any]:
    """The recipe in a config's fields, in the current format."""
    if "tversky" not in saved:
        raise ValueError("this checkpoint has no Tversky layers: load it with transformers, then convert it")
    version = saved["tversky"].get("format_version")
    if version not in (1, FORMAT_VERSION):
        raise ValueError(f"the checkpoint has format version {version}, but this release reads 1 to {FORMAT_VERSION}")
    return _from_version_1(saved) if version == 1 else dict(saved["tversky"])


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew a fixed list of classes, and left the paths and the ties to follow from the name."""
    recipe = dict(saved["tversky"])
    name = recipe["base_class"]
    is_gpt2 = name.startswith("GPT2")
    if name.endswith(("LMHeadModel", "ForCausalLM")):
        head = "lm_head"
    elif name.startswith(("Llama", "Mistral", "Qwen")) or name == "GPT2ForSequenceClassification":
        head = "score"
    else:
        head = "classifier.out_proj" if name == "RobertaForSequenceClassification" else "classifier"
    recipe |= {"format_version": FORMAT_VERSION, "base_module": "transformers", "head_path": head, "ties": {}}
    recipe["blocks_path"] = "transformer.h" if is_gpt2 else "model.layers"
    if head == "lm_head" and saved["tie_word_embeddings"]:
        recipe["ties"]["lm_head.weight"] = "transformer.wte.weight" if is_gpt2 else "model.embed_tokens.weight"
    if recipe.pop("share_features"):
        recipe["ties"] |= {f"{path}.features": f"{head}.features" for path in projection_paths(recipe)[1:]}
    if "initializer_range" in recipe:
        recipe["guarded"] = {"initializer_range": recipe.pop("initializer_range")}
    return recipe


class ConvertedConfig(Base):
    def to_json_file(self, json_file_path: str | PathLike[str], use_diff: bool = True) -> None:
        saved = json.loads(self.to_json_string(use_diff))
        guarded = self._field_to_guard(saved)
        saved["tversky"]["guarded"] = {name: saved[name] for name in guarded}
        saved |= dict.fromkeys(guarded, GUARD)
        saved |= {"model_type": MODEL_TYPE, "architectures": [PREFIX + saved["tversky"]["base_class"]]}
        Path(json_file_path).write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    def _field_to_guard(self, saved: dict[str, Any]) -> list[str]:
        """A number of this model's own, if it has one. The generic config computes with sizes and token ids."""
        generic = {field.name for field in dataclasses.fields(PreTrainedConfig)} | {"vocab_size", "num_hidden_layers"}
        names = [field.name for field in dataclasses.fields(self) if field.name not in generic]
        numbers = [name for name in names if type(saved.get(name)) in (float, int) and not name.endswith("_token_id")]
        return sorted(numbers, key=lambda name: not name.startswith("init"))[:1]

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        saved, unused = super().get_config_dict(*args, **kwargs)
        recipe = recipe_of(saved)
        return saved | recipe.pop("guarded") | {"model_type": cls.model_type, "tversky": recipe}, unused

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{"tversky": recipe_of(state)} if "tversky" in state else {})
