"""Opening a saved converted model, or an adapter of one."""

import json
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file

from tversky_kernels.hf import classes
from tversky_kernels.hf.config import recipe_of

# The keywords of `from_pretrained` that say where one folder is, and those that say how to fetch any.
PLACE = ("subfolder", "revision")
ACCESS = ("cache_dir", "force_download", "proxies", "token", "local_files_only")


def load(name_or_path: str | PathLike[str], *, model_class: type[PreTrainedModel] | None = None, **kwargs: Any) -> Any:
    """A converted model from what its `save_pretrained` wrote, or a `PeftModel` from an adapter of one.

    `model_class` is the class that was converted, if it is your own and has moved. The other keywords are those of
    `from_pretrained`, and `is_trainable` for an adapter.
    """
    name = fspath(name_or_path)
    where = {key: value for key, value in kwargs.items() if key in PLACE + ACCESS}
    adapter = find_adapter_config_file(name, **where)
    if adapter is not None and not Path(adapter).with_name("config.json").exists():
        return _load_adapter(name, Path(adapter), where, model_class=model_class, **kwargs)
    saved, _ = PreTrainedConfig.get_config_dict(name, **kwargs)
    if not saved:
        raise FileNotFoundError(f"{name} has no config.json")
    recipe = recipe_of(saved)
    base: Any = model_class or classes.saved_class(recipe)
    return classes.model_class(base).from_pretrained(name, **kwargs)


def _load_adapter(
    name: str, config_file: Path, where: dict[str, Any], is_trainable: bool = False, **kwargs: Any
) -> Any:
    from peft import PeftModel

    config = json.loads(config_file.read_text(encoding="utf-8"))
    advice = "Build or load the converted model, and pass it to PeftModel.from_pretrained"
    if not (base_name := config.get("base_model_name_or_path")):
        raise ValueError(f"the adapter in {name} names no base, since that had not been saved. {advice}")
    kwargs = {key: value for key, value in kwargs.items() if key not in PLACE}
    try:
        base = load(base_name, revision=config.get("revision") or "main", **kwargs)
    except (OSError, ValueError) as error:
        error.add_note(f"{base_name} is the base that the adapter in {name} names. {advice}")
        raise
    return PeftModel.from_pretrained(base, name, is_trainable=is_trainable, **where)
