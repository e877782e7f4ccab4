"""What every converted model adds to its `transformers` class: the layers, drawing them, saving and loading."""

import os
from typing import Any

from torch import nn
from transformers.initialization import guard_torch_init_functions

from tversky_kernels.hf.config import describe, projection_paths
from tversky_kernels.hf.feed_forward import TverskyFeedForward
from tversky_kernels.hf.stored import StoredPrototypes
from tversky_kernels.hf.ties import TiedLayers
from tversky_kernels.layers import TverskyProjection
from tversky_kernels.matching import Agreement


def fresh_layers(model: Any, recipe: dict[str, Any]) -> dict[str, nn.Module]:
    """New modules, by the path of the ones that they replace. The model itself is not touched."""
    head_path, *block_paths = _replaced_paths(recipe)
    head, config = model.get_submodule(head_path), model.config
    layers: dict[str, nn.Module] = {
        head_path: TverskyProjection(head.in_features, head.out_features, **recipe["head"], **_placed_as(head))
    }
    for path, options in zip(block_paths, recipe["feed_forward"], strict=True):
        layers[path] = TverskyFeedForward(
            config.hidden_size,
            gain=config.initializer_range,
            dropout=getattr(config, "resid_pdrop", 0.0),
            **options,
            **_placed_as(model.get_submodule(path)),
        )
    return layers


def _replaced_paths(recipe: dict[str, Any]) -> list[str]:
    head, *blocks = projection_paths(recipe)
    return [head, *(path.removesuffix(".projection") for path in blocks)]


def _placed_as(module: nn.Module) -> dict[str, Any]:
    weight = next(module.parameters())
    return {"device": weight.device, "dtype": weight.dtype}


class ConvertedModel(TiedLayers, StoredPrototypes):
    # What `convert` measured of the new head. It is None for a fresh head, and is not saved.
    agreement: Agreement | None = None

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        self._building = True
        super().__init__(config, *args, **kwargs)
        self._building = False
        self._install(fresh_layers(self, config.tversky))

    def _install(self, layers: dict[str, nn.Module]) -> None:
        self._release_old_head()
        for path, layer in layers.items():
            self.set_submodule(path, layer.train(self.training))
            if not next(layer.parameters()).is_meta:
                _mark_drawn(*layer.modules())
        ties = self.config.tversky["ties"]
        self._tie(ties)
        self._record_ties(ties)
        self._record_options()

    def _record_options(self) -> None:
        recipe = self.config.tversky
        head, *blocks = (describe(self.get_submodule(path)) for path in projection_paths(recipe))  # type: ignore[arg-type]
        recipe |= {"head": head, "feed_forward": blocks}

    def initialize_weights(self) -> None:
        """As in transformers, which would pass over the new layers: what is neither drawn nor loaded is drawn."""
        paths = [] if self._building else _replaced_paths(self.config.tversky)
        pending = [layer for layer in map(self.get_submodule, paths) if not hasattr(layer, "_is_hf_initialized")]
        outer = {p for name, p in self.named_parameters(remove_duplicate=False) if not name.startswith(tuple(paths))}
        with guard_torch_init_functions():
            for layer in pending:
                layer.reset_parameters()  # type: ignore[operator]
        # Marked, so that the model's own rules leave them alone. A tied embedding is still the model's to draw.
        for layer in pending:
            _mark_drawn(*layer.modules(), *set(layer.parameters()) - outer)
        super().initialize_weights()

    def _resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        # transformers resizes only an nn.Linear, so one carries the prototypes and the bias through.
        path = self.config.tversky["head_path"]
        head: Any = self.get_submodule(path)
        carrier = nn.Linear(head.in_features, head.out_features, device="meta")
        carrier.weight, carrier.bias = head.weight, head.bias
        self.set_submodule(path, carrier)
        try:
            embedding = super()._resize_token_embeddings(*args, **kwargs)
            resized = self.get_submodule(path)
            head.weight, head.bias, head.out_features = resized.weight, resized.bias, resized.out_features
        finally:
            self.set_submodule(path, head)
        return embedding

    def _set_origin(self, name_or_path: str) -> None:
        """Where these weights can be loaded from, which PEFT writes in an adapter as its base."""
        self.name_or_path = self.config.name_or_path = name_or_path

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        if self._hf_peft_config_loaded:  # only the adapter is written
            return super().save_pretrained(save_directory, *args, **kwargs)
        # An option such as the scale, or a tie, may have been changed since the conversion.
        self._record_options()
        self._record_ties(self._current_ties())
        super().save_pretrained(save_directory, *args, **kwargs)
        self._set_origin(os.path.abspath(save_directory))

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As in transformers, except that weights which do not fit are an error, not a warning."""
        loaded: Any = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        model, report = loaded
        if faults := {kind: sorted(found) for kind, found in report.items() if found}:
            raise ValueError(f"the checkpoint's weights do not fit its config: {faults}")
        folder = os.path.join(model.name_or_path, subfolder := kwargs.get("subfolder") or "")
        if os.path.isdir(folder) or subfolder:
            model._set_origin(os.path.abspath(folder) if os.path.isdir(folder) else "")
        return loaded if output_loading_info else model


def _mark_drawn(*things: Any) -> None:
    for thing in things:
        thing._is_hf_initialized = True
