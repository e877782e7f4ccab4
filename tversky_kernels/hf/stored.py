"""The head's prototypes in checkpoints and adapters: [classes, d, 1], a shape that no linear head accepts.

A loader that never reads the saved config would otherwise take them for a linear head's weight. Prototypes that are
tied to the embedding are stored there, and leave a stub with no rows under the head's name.
"""

import dataclasses
import re
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.accelerate import load_offloaded_parameter

from tversky_kernels.layers import TverskyProjection

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Base
else:
    Base = object

ADAPTER_PREFIX = "base_model."


def _unmarked(name: str, stored: Tensor) -> dict[str, Tensor]:
    if stored.dim() != 3:
        return {name: stored}
    return {name: stored.squeeze(-1)} if stored.numel() else {}


class _Unmark(ConversionOps):
    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        ((stored,),) = input_dict.values()
        return _unmarked(kwargs["full_layer_name"], stored)


class StoredPrototypes(Base):
    def _prototype_names(self) -> list[str]:
        """One, unless an adapter has made copies of the head."""
        path = self.config.tversky["head_path"]
        modules = self.get_submodule(path).named_modules(prefix=path)
        return [f"{name}.weight" for name, module in modules if isinstance(module, TverskyProjection)]

    def gather_sharded_state_dict_for_save(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        # The last step of `save_pretrained` that sees whole tensors under the model's own names.
        state = dict(super().gather_sharded_state_dict_for_save(*args, **kwargs))
        name = f"{self.config.tversky['head_path']}.weight"
        if name in state:
            prototypes = load_offloaded_parameter(self, name) if state[name].is_meta else state[name]
            is_tied = name in self.config.tversky["ties"]
            state[name] = prototypes.new_empty(0, prototypes.shape[1], 1) if is_tied else prototypes[..., None]
        elif (name := f"{ADAPTER_PREFIX}model.{name}") in state:
            state[name] = state[name][..., None]
        return state

    def state_dict(self, *args: Any, prefix: str = "", **kwargs: Any) -> Any:
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        # PEFT saves a part of its wrapper's state dict, without calling `save_pretrained`.
        if prefix.startswith(ADAPTER_PREFIX) and not kwargs.get("keep_vars"):
            for name in {prefix + name for name in self._prototype_names()} & state.keys():
                state[name] = state[name][..., None]
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in {prefix + name for name in self._prototype_names()} & state_dict.keys():
            state_dict.update(_unmarked(name, state_dict.pop(name)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        ours = [WeightConverter(f"^{re.escape(name)}$", name, [_Unmark()]) for name in model._prototype_names()]
        load_config = dataclasses.replace(load_config, weight_mapping=[*(load_config.weight_mapping or []), *ours])
        report, offloaded = super(StoredPrototypes, model)._load_pretrained_model(  # noqa: UP008  (static, so it has no self)
            model, state_dict, checkpoint_files, load_config, expected_keys
        )
        # `save_pretrained` undoes the conversions on this list.
        model._weight_conversions = [step for step in model._weight_conversions if all(step is not o for o in ours)]
        for alias, source in model.config.tversky["ties"].items():
            if alias in report.missing_keys and source in (offloaded or {}):
                offloaded[alias] = offloaded[source]
        return report, offloaded
