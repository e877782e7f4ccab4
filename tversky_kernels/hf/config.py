"""The config of a converted model. Its `tversky` entry says how to build the layers again.

The file is written so that `transformers` alone refuses it. Otherwise it would read the prototypes as a linear head.
"""

import json
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tversky_kernels.layers import TverskyProjection

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Base
else:
    Base = object

FORMAT_VERSION = 1

# The auto classes stop at the unknown model type. A named class only warns of that, but stops at a field of the
# wrong type and prints its value. Tokenizers and `Trainer` read the file as a generic config, which has no such field.
MODEL_TYPE = "tversky_kernels"
GUARD_FIELD = "initializer_range"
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
        "signed": layer.signed,
    }


def recipe_of(saved: dict[str, Any]) -> dict[str, Any]:
    if "tversky" not in saved:
        raise ValueError("this checkpoint has no Tversky layers: load it with transformers, then convert it")
    version = saved["tversky"].get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"the checkpoint has format version {version}, but this release reads {FORMAT_VERSION}")
    return saved["tversky"]


class ConvertedConfig(Base):
    def to_json_file(self, json_file_path: str | PathLike[str], use_diff: bool = True) -> None:
        saved = json.loads(self.to_json_string(use_diff))
        saved["tversky"][GUARD_FIELD] = saved[GUARD_FIELD]
        saved |= {"model_type": MODEL_TYPE, GUARD_FIELD: GUARD}
        Path(json_file_path).write_text(json.dumps(saved, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        saved, unused = super().get_config_dict(*args, **kwargs)
        return saved | {"model_type": cls.model_type, GUARD_FIELD: recipe_of(saved).pop(GUARD_FIELD)}, unused
