"""The new layers' shared parameters. The recipe's `ties` map each name to that of the parameter which it shares."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn
from transformers import PreTrainedModel

from tversky_kernels.hf.config import projection_paths

if TYPE_CHECKING:
    Base = PreTrainedModel
else:
    Base = object

PARAMETERS = ("weight", "bias", "features", "theta", "alpha", "beta")


class TiedLayers(Base):
    _building = False  # while the original class builds itself, with its own head

    def _release_old_head(self) -> None:
        """Take the old head out of the original class's ties. Its others, such as T5's embeddings, stay."""
        head, others = self.config.tversky["head_path"] + ".", False
        for path, owner in self.named_modules():
            if isinstance(owner, PreTrainedModel):
                prefix = path and path + "."
                ties = {
                    alias: source
                    for alias, source in PreTrainedModel.get_expanded_tied_weights_keys(owner).items()
                    if not (prefix + alias).startswith(head) and not (prefix + source).startswith(head)
                }
                owner._tied_weights_keys, owner.all_tied_weights_keys = ties, dict(ties)
                others |= bool(ties)
        self._ties_only_the_head = not others

    def _record_ties(self, ties: dict[str, str]) -> None:
        recipe = self.config.tversky
        own = {alias: source for alias, source in self._tied_weights_keys.items() if not self._is_new(alias)}
        recipe["ties"], self._tied_weights_keys = ties, own | ties
        if getattr(self, "_ties_only_the_head", True) and hasattr(self.config, "tie_word_embeddings"):
            self.config.tie_word_embeddings = f"{recipe['head_path']}.weight" in ties
        self.all_tied_weights_keys = self.get_expanded_tied_weights_keys(all_submodels=True)

    def _is_new(self, name: str) -> bool:
        return name.startswith(tuple(path + "." for path in projection_paths(self.config.tversky)))

    def _current_ties(self) -> dict[str, str]:
        """The ties as they are now, since a user or an adapter may have given a layer a copy of its own."""
        self._check_ties()
        recorded = self.config.tversky["ties"]
        new = [f"{path}.{name}" for path in projection_paths(self.config.tversky) for name in PARAMETERS]
        outer = [name for name in (*recorded.values(), *dict(self.named_parameters())) if not self._is_new(name)]
        sources: dict[Hashable, str] = {}
        ties = {}
        for name in *outer, *new:
            parameter = _resolve(self, name)
            if parameter is not None and (source := sources.setdefault(_identity(parameter), name)) != name:
                ties[name] = source
        ties = {alias: source for alias, source in ties.items() if self._is_new(alias)}
        # What is on the meta device has yet to be loaded, or is offloaded, and its tie cannot be seen.
        return ties | {
            alias: source
            for alias, source in recorded.items()
            if any(getattr(_resolve(self, name), "is_meta", False) for name in (alias, source))
        }

    def _check_ties(self) -> None:
        """PyTorch 2.11 gives each `fully_shard` group its own copy of a shared parameter, and says nothing."""
        for alias, source in self.config.tversky["ties"].items():
            one, other = _resolve(self, alias), _resolve(self, source)
            if one is not other and one is not None and (hasattr(one, "device_mesh") or hasattr(other, "device_mesh")):
                raise RuntimeError(
                    f"{alias} and {source} were one parameter, and sharding has made them two. Put their layers in one "
                    "fully_shard call. If you untied them yourself, call tie_weights() before you shard the model"
                )

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        if self._building or all_submodels:
            return super().get_expanded_tied_weights_keys(all_submodels)
        # transformers drops every tie when the word embeddings are not tied.
        return dict(self._tied_weights_keys)

    def tie_weights(self, missing_keys: set[str] | None = None, recompute_mapping: bool = True, **kwargs: Any) -> None:
        if missing_keys is None and not self._building:
            # The prototypes follow a new embedding, as a linear head does. A bank that was untied stays so.
            recipe = self.config.tversky
            prototypes = f"{recipe['head_path']}.weight"
            embedding = {alias: source for alias, source in recipe["ties"].items() if alias == prototypes}
            self._record_ties(self._current_ties() | embedding)
        super().tie_weights(missing_keys=missing_keys, recompute_mapping=recompute_mapping, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        # Moving to or from the meta device gives each module a parameter of its own.
        ties = {} if self._building else self._current_ties()
        super()._apply(*args, **kwargs)
        self._tie(ties)
        return self

    def _tie(self, ties: dict[str, str]) -> None:
        for alias, source in ties.items():
            if _resolve(self, alias) is not (parameter := _resolve(self, source)):
                owner, _, name = alias.rpartition(".")
                setattr(_resolve(self, owner), name, parameter)


def _resolve(module: Any, name: str) -> Any:
    """By attribute, which the wrappers of PEFT, FSDP and the compiler pass on. None if it has been removed."""
    for part in name.split("."):
        module = getattr(module, part, None)
    return module


def _identity(parameter: Tensor) -> Hashable:
    # `load_state_dict(assign=True)` wraps one storage in several parameters.
    if type(parameter) is nn.Parameter and parameter.numel() and not parameter.is_meta:
        return parameter.device, parameter.data_ptr(), parameter.shape
    return id(parameter)
