"""What every converted model adds to its `transformers` class: the layers, their ties, saving and loading."""

from typing import TYPE_CHECKING, Any

from torch import nn

from tversky_kernels.hf.config import describe
from tversky_kernels.hf.feed_forward import TverskyFeedForward
from tversky_kernels.hf.layouts import Layout
from tversky_kernels.layers import TverskyProjection

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Base
else:
    Base = object


def build_layers(model: Any, layout: Layout, recipe: dict[str, Any]) -> dict[str, nn.Module]:
    """The new modules, by the path of the ones that they replace. The model itself is not touched."""
    head, config = model.get_submodule(layout.head), model.config
    if type(head) is not nn.Linear:
        raise TypeError(f"{layout.head} must be an nn.Linear; got {type(head).__name__}")
    layers: dict[str, nn.Module] = {
        layout.head: TverskyProjection(head.in_features, head.out_features, **recipe["head"], **_placed_as(head))
    }
    for index, options in enumerate(recipe["feed_forward"]):
        path = f"{layout.blocks}.{index}.mlp"
        layers[path] = TverskyFeedForward(
            config.hidden_size,
            gain=config.initializer_range,
            dropout=getattr(config, "resid_pdrop", 0.0),
            **options,
            **_placed_as(model.get_submodule(path)),
        )
    return layers


def _placed_as(module: nn.Module) -> dict[str, Any]:
    weight = next(module.parameters())
    return {"device": weight.device, "dtype": weight.dtype}


class ConvertedModel(Base):
    layout: Layout
    _shared_banks: dict[str, str] = {}  # noqa: RUF012  (empty while the original class builds itself)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._install(build_layers(self, self.layout, config.tversky))

    def _install(self, layers: dict[str, nn.Module]) -> None:
        for path, layer in layers.items():
            self.set_submodule(path, layer.train(self.training))
        if self.config.tversky["share_features"]:
            banks = [f"{path}.projection.features" for path in layers if path != self.layout.head]
            self._shared_banks = dict.fromkeys(banks, f"{self.layout.head}.features")
        self._tied_weights_keys = (self._tied_weights_keys or {}) | self._shared_banks
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys(all_submodels=True)
        self.tie_weights()
        self._record_options()

    def _projections(self) -> dict[str, TverskyProjection]:
        return {path: module for path, module in self.named_modules() if isinstance(module, TverskyProjection)}

    def _record_options(self) -> None:
        options = {path: describe(layer) for path, layer in self._projections().items()}
        self.config.tversky |= {"head": options.pop(self.layout.head), "feed_forward": list(options.values())}

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        # transformers drops every tie when the word embeddings are not tied.
        return super().get_expanded_tied_weights_keys(all_submodels) | self._shared_banks

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        # An option such as the scale may have been changed since the conversion.
        self._record_options()
        super().save_pretrained(*args, **kwargs)

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As in transformers, except that weights which do not fit are an error, not a warning."""
        loaded: Any = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        model, report = loaded
        if faults := {kind: sorted(found) for kind, found in report.items() if found}:
            raise ValueError(f"the checkpoint's weights do not fit its config: {faults}")
        return loaded if output_loading_info else model

    def _get_name(self) -> str:
        # `Trainer` goes by this name to decide whether label smoothing must shift the labels.
        return self.config.tversky["base_class"]
