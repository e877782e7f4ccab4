"""The learned layers: `TverskyProjection` in place of `nn.Linear`, and `TverskySimilarity` in place of cosine."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from tversky_kernels import functional
from tversky_kernels.core.options import Difference, Intersection, Model, Options, check_choice
from tversky_kernels.core.stored import Stored
from tversky_kernels.core.torch_private import metadata_of
from tversky_kernels.core.values import TopK
from tversky_kernels.prepared import Prepared
from tversky_kernels.snapshots import prototypes_of, snapshot_of

Init = Literal["scaled", "uniform"]

# A ratio lies in [0, 1], which is too narrow a range for logits.
RATIO_LOGIT_SCALE = 16.0
# Faint prototypes put every ratio near 0, so that the logits start level even at that scale.
RATIO_PROTOTYPE_GAIN = 0.1
# Contrast logits spread as √(K/d). Beyond this many features a dimension, smaller features make up for it.
FEATURES_PER_DIMENSION = 4
OPTIONS_ENTRY = "tversky_options"  # in a state dict's metadata
FORWARD_OPTIONS = tuple(name for name in Options._fields if name != "straight_through")
PARAMETERS = "features", "theta", "alpha", "beta", "weight", "bias"


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1; got {size}")


class TverskyLayer(nn.Module):
    """What both layers have: a feature bank, the three scalars, and the options of `similarity`."""

    ratio_scale = 1.0

    def __init__(
        self,
        in_features: int,
        num_features: int,
        *,
        init: Init = "scaled",
        scale: float | None = None,
        theta: float = 1.0,
        alpha: float = 1.0,
        beta: float = 0.25,
        intersection: Intersection = "product",
        difference: Difference = "ignorematch",
        model: Model = "contrast",
        normalize: bool = False,
        smoothing: float = 0.0,
        straight_through: bool = True,
        signed: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_sizes(in_features=in_features, num_features=num_features)
        Options(intersection=intersection, difference=difference, model=model).checked()
        check_choice("init", init, ("scaled", "uniform"))
        self.in_features, self.num_features, self.init = in_features, num_features, init
        self.intersection, self.difference, self.model = intersection, difference, model
        self.normalize, self.smoothing, self.signed = normalize, smoothing, signed
        self.straight_through = straight_through
        self.scale = scale if scale is not None else num_features**-0.5 if model == "contrast" else self.ratio_scale
        self.starting_scalars = theta, alpha, beta
        self.features = nn.Parameter(torch.empty(num_features, in_features, device=device, dtype=dtype))
        self.theta, self.alpha, self.beta = (nn.Parameter(self.features.new_empty(1)) for _ in range(3))
        TverskyLayer.reset_parameters(self)  # a subclass has yet to make its own parameters

    def reset_parameters(self) -> None:
        self._draw(self.features, self._feature_std())
        for scalar, start in zip((self.theta, self.alpha, self.beta), self.starting_scalars, strict=True):
            nn.init.constant_(scalar, start)

    def _feature_std(self) -> float:
        return self.in_features**-0.5

    def _draw(self, parameter: Tensor, std: float) -> None:
        if self.init == "uniform":
            nn.init.uniform_(parameter)
        else:
            nn.init.normal_(parameter, std=std)

    def scalars(self) -> tuple[Tensor, Tensor, Tensor]:
        """θ, α and β as the score uses them. A negative one would put a pole in a ratio."""
        if self.model == "ratio" and not self.signed:
            return self.theta.abs(), self.alpha.abs(), self.beta.abs()
        return self.theta, self.alpha, self.beta

    def options(self) -> dict[str, Any]:
        """The keywords that give this layer's forward values in the functions."""
        return {name: getattr(self, name) for name in FORWARD_OPTIONS}

    def projections(self, x: Tensor) -> Tensor:
        """x·f_k as this layer sees it, for inspection: [..., d] gives [..., K], with no gradient."""
        return functional.prepare(x, self.features, normalize=self.normalize).projections

    def select_features(self, keep: Any) -> Self:
        """A copy with only some features, given as indices or a bool mask [K]. Each keeps its share of every score."""
        index = torch.as_tensor(keep, device=self.features.device)
        bank = self.features.detach()[index] if index.dim() == 1 and len(index) else self.features[:0]
        if len(bank) == 0 or len(torch.arange(len(self.features), device=index.device)[index].unique()) != len(bank):
            raise ValueError("keep must be a list or a mask of one or more different features")
        smaller = deepcopy(self, {id(self.features): nn.Parameter(bank, self.features.requires_grad)})
        smaller.num_features = len(bank)
        return smaller

    def query_vectors(self, a: Tensor) -> Tensor:
        """`query_vectors(a) @ target_vectors(b).T` is this layer's scores, for any engine that takes inner products."""
        return self._apply_to(functional.query_vectors, (a,), self.theta, self.alpha, self.beta)

    def _score(self, function: Any, a: Tensor, b: Tensor | Prepared, *args: Any, **extra: Any) -> Any:
        return self._apply_to(function, (a, b), *args, self.theta, self.alpha, self.beta, **extra)

    def _apply_to(self, function: Any, objects: tuple[Any, ...], *args: Any, **extra: Any) -> Any:
        try:
            return function(
                *objects, self.features, *args, straight_through=self.straight_through, **self.options(), **extra
            )
        except ValueError:
            for x in objects:
                if isinstance(x, Tensor) and x.shape[-1:] != (self.in_features,):
                    raise ValueError(
                        f"the input is {list(x.shape)}, but the layer has in_features={self.in_features}"
                    ) from None
            raise

    def _forward_options(self) -> dict[str, Any]:
        options = Options(**self.options()).checked()._asdict()
        unused = {"straight_through"} | ({"smoothing", "signed"} if self.model == "contrast" else set())
        return {name: value for name, value in options.items() if name not in unused}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata_of(destination, prefix)[OPTIONS_ENTRY] = self._forward_options()

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: Any, errors: Any
    ) -> None:
        own, has_weights = self._forward_options(), any(key.startswith(prefix) for key in state)
        saved = metadata.get(OPTIONS_ENTRY, own) if has_weights else own
        if differences := [f"{n}={value!r} (here {own.get(n)!r})" for n, value in saved.items() if own.get(n) != value]:
            errors.append(
                f"{prefix.removesuffix('.') or 'the layer'} was saved with {', '.join(differences)}. Build it with "
                "those options; or to take the weights all the same, call load_state_dict(dict(state))"
            )
        else:
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def to_stored(self) -> Stored:
        tensors = {name: x for name in PARAMETERS if (x := getattr(self, name, None)) is not None}
        if computed := [name for name, x in tensors.items() if not isinstance(x, nn.Parameter)]:
            raise ValueError(f"{computed[0]} is computed by a hook, such as pruning's: make it a parameter again first")
        options = Options(**self.options(), straight_through=self.straight_through).checked()._asdict()
        options |= dict(zip(("theta", "alpha", "beta"), map(float, self.starting_scalars), strict=True), init=self.init)
        # Of parameters that are tied together, the first is stored.
        owners = {name: next(first for first in tensors if tensors[first] is x) for name, x in tensors.items()}
        frozen = [name for name, x in tensors.items() if not x.requires_grad]
        facts = {"options": options, "owners": owners, "frozen": frozen}
        return Stored({name: tensors[name] for name in owners.values()}, facts)

    @classmethod
    def from_stored(cls, stored: Stored) -> Self:
        own = {name: nn.Parameter(x, name not in stored.facts["frozen"]) for name, x in stored.tensors.items()}
        tensors, options = {name: own[owner] for name, owner in stored.facts["owners"].items()}, stored.facts["options"]
        if "weight" in tensors:
            options = options | {"out_features": len(tensors["weight"])}
        count, width = tensors["features"].shape
        layer = cls(in_features=width, num_features=count, device="meta", **options)
        for name, parameter in tensors.items():
            setattr(layer, name, parameter)
        return layer

    def extra_repr(self) -> str:
        options = self.options() | {"straight_through": self.straight_through}
        return ", ".join(
            [f"num_features={self.num_features}", *(f"{name}={value!r}" for name, value in options.items())]
        )


class TverskyProjection(TverskyLayer):
    """Scores each input against `out_features` learned prototypes: scale·similarity(x, weight) + bias.

    `theta`, `alpha` and `beta` are starting values. `scale=None` is K^−½ for the contrast model and 16 for the ratio,
    which uses the scalars' absolute values unless `signed`. The other options are those of `similarity`.
    Share `features`, or tie `weight` to an embedding, by assignment.
    """

    ratio_scale = RATIO_LOGIT_SCALE
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_features: int,
        *,
        bias: bool = False,
        init: Init = "scaled",
        scale: float | None = None,
        theta: float = 1.0,
        alpha: float = 0.5,
        beta: float = 0.5,
        intersection: Intersection = "product",
        difference: Difference = "ignorematch",
        model: Model = "contrast",
        normalize: bool = False,
        smoothing: float = 0.0,
        straight_through: bool = True,
        signed: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _check_sizes(out_features=out_features)
        super().__init__(
            in_features,
            num_features,
            init=init,
            scale=scale,
            theta=theta,
            alpha=alpha,
            beta=beta,
            intersection=intersection,
            difference=difference,
            model=model,
            normalize=normalize,
            smoothing=smoothing,
            straight_through=straight_through,
            signed=signed,
            device=device,
            dtype=dtype,
        )
        self.out_features = out_features
        self.weight = nn.Parameter(self.features.new_empty(out_features, in_features))
        self.register_parameter("bias", nn.Parameter(self.features.new_empty(out_features)) if bias else None)
        self._reset_prototypes()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_prototypes()

    def _reset_prototypes(self) -> None:
        gain = RATIO_PROTOTYPE_GAIN if self.model == "ratio" else 1.0
        self._draw(self.weight, gain * self.in_features**-0.25)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _feature_std(self) -> float:
        if self.model == "ratio":
            return super()._feature_std()
        return max(self.in_features, self.num_features / FEATURES_PER_DIMENSION) ** -0.5

    def forward(self, x: Tensor, target: Tensor | None = None, **loss_options: Any) -> Tensor:
        """Scores [..., out_features], or with `target` the fused loss, which takes `cross_entropy`'s keywords."""
        prototypes = prototypes_of(self)
        if target is not None:
            return self._score(functional.cross_entropy, x, prototypes, target, bias=self.bias, **loss_options)
        if loss_options:
            raise TypeError(f"{', '.join(loss_options)} only apply to the loss, which needs a target")
        return self._score(functional.similarity, x, prototypes, bias=self.bias)

    def query_vectors(self, a: Tensor) -> Tensor:
        vectors = super().query_vectors(a)
        return vectors if self.bias is None else nn.functional.pad(vectors, (0, 1), value=1.0)

    def target_vectors(self) -> Tensor:
        """One for each prototype, with its bias last."""
        vectors = self._apply_to(functional.target_vectors, (self.weight,))
        return vectors if self.bias is None else torch.cat([vectors, self.bias[:, None].to(vectors.dtype)], 1)

    @contextmanager
    def prepared(self) -> Iterator[Self]:
        """Project the prototypes once for this thread's calls in the block, where they need no gradient."""
        with snapshot_of(self):
            yield self

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}, bias={self.bias is not None}"


class TverskySimilarity(TverskyLayer):
    """A learned, asymmetric similarity: scale·similarity(a, b).

    `theta`, `alpha` and `beta` are starting values. α starts above β, because at α = β the score is symmetric and the
    features get no gradient towards a direction. `scale=None` is K^−½ for the contrast model and 1 for the ratio,
    which uses the scalars' absolute values unless `signed`. The other options are those of `similarity`.
    """

    def forward(self, a: Tensor, b: Tensor | Prepared, *, paired: bool = False) -> Tensor:
        """Every row of a against every row of b."""
        return self._score(functional.paired_similarity if paired else functional.similarity, a, self._current(b))

    def paired(self, a: Tensor, b: Tensor | Prepared) -> Tensor:
        """Row i of a against row i of b. It goes through `forward`, so that hooks run."""
        return self(a, b, paired=True)

    def prepare(self, b: Tensor) -> Prepared:
        return functional.prepare(b, self.features, normalize=self.normalize)

    def topk(self, a: Tensor, b: Tensor | Prepared, k: int, *, where: Any = None) -> TopK:
        return self._score(functional.topk, a, self._current(b), k, where=where)

    def target_vectors(self, b: Tensor | Prepared) -> Tensor:
        return self._apply_to(functional.target_vectors, (self._current(b),))

    def _current(self, b: Tensor | Prepared) -> Tensor | Prepared:
        if isinstance(b, Prepared):
            b.check_bank(self.features)
        return b

    def extra_repr(self) -> str:
        return f"{self.in_features}, {super().extra_repr()}"
