"""Pictures of shares, prototypes and decision regions. Only drawing one imports matplotlib."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tversky_kernels.explain.shares import Shares

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
SHARE_COLOURS = "#009E73", "#E69F00", "#0072B2"
# Without this, matplotlib reads text between dollar signs as mathematics.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_shares(
    shares: Shares,
    *,
    top: int = 10,
    names: tuple[str, str] = ("input", "prototype"),
    feature_names: Sequence[str] | None = None,
    title: str = "",
    ax: "Axes | None" = None,
) -> "Axes":
    """Bars for the `top` features with the largest shares of one score. The legend has the sums over all features."""
    if shares.common.dim() != 1:
        raise ValueError(f"shares must be of one score; got a batch {list(shares.common.shape[:-1])}. Pass shares[i]")
    if top < 1:
        raise ValueError(f"top must be at least 1; got {top}")
    parts = torch.stack([shares.common, shares.a_only, shares.b_only]).cpu().double()
    feature_names = _labels("feature_names", feature_names, parts.shape[1], "feature ")
    shown = parts.abs().sum(0).argsort(descending=True, stable=True)[:top]
    ax = ax or _figure(6, 1.8 + 0.22 * len(shown)).add_subplot()

    rows, right, left = range(len(shown)), torch.zeros(len(shown)), torch.zeros(len(shown))
    stacks = []
    for bars, colour in zip(parts[:, shown], SHARE_COLOURS, strict=True):
        stacks.append(ax.barh(rows, bars.tolist(), left=torch.where(bars < 0, left, right).tolist(), color=colour))
        right, left = right + bars.clamp(min=0), left + bars.clamp(max=0)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.use_sticky_edges = False
    ax.set_yticks(rows, [feature_names[k] for k in shown.tolist()], **AS_TYPED)
    ax.set_ylim(len(shown) - 0.4, -0.6)
    whole = "the score" if shares.model == "contrast" else "the ratio's denominator"
    ax.set_xlabel(f"share of {whole} (output {float(shares.output):.3g})")
    ax.set_title(title, **AS_TYPED)
    ax.spines[["top", "right"]].set_visible(False)
    kinds = "common", f"only in {names[0]}", f"only in {names[1]}"
    sums = [f"{kind}: {part.sum():+.3g}" for kind, part in zip(kinds, parts, strict=True)]
    _legend(ax, stacks, sums, title=f"all {parts.shape[1]} features")
    return ax


def plot_prototypes(
    images: Tensor,
    labels: Sequence[str] | None = None,
    *,
    columns: int = 10,
    figure: "Figure | SubFigure | None" = None,
) -> "Figure | SubFigure":
    """A grid of images [M, H, W], or [M, C, H, W] with 1 or 3 channels, each stretched to its own range."""
    if images.dim() == 3:
        images = images[:, None]
    if images.dim() != 4 or images.shape[1] not in (1, 3) or not images.numel():
        raise ValueError(f"images must be [M, H, W], or [M, C, H, W] with C 1 or 3; got {list(images.shape)}")
    if columns < 1:
        raise ValueError(f"columns must be at least 1; got {columns}")
    labels, columns = _labels("labels", labels, len(images)), min(columns, len(images))
    rows = -(-len(images) // columns)
    figure = figure or _figure(columns, 1.25 * rows)
    for place, (image, label) in enumerate(zip(images.detach().cpu().float(), labels, strict=True), start=1):
        stretched = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-30)
        ax = figure.add_subplot(rows, columns, place)
        ax.imshow(stretched.permute(1, 2, 0).numpy(), cmap="gray", vmin=0, vmax=1)
        ax.set_title(label, fontsize="medium", **AS_TYPED)
        ax.set_axis_off()
    return figure


@torch.no_grad()
def plot_regions(
    model: Callable[[Tensor], Tensor],
    points: Tensor,
    classes: Tensor,
    labels: Sequence[str] | None = None,
    *,
    resolution: int = 200,
    title: str = "",
    ax: "Axes | None" = None,
) -> "Axes":
    """The class that `model` scores highest around points [N, 2], drawn over it in the colours of their classes [N].

    Where the best score is a tie or NaN, the plane stays white.
    """
    if points.dim() != 2 or points.shape[1] != 2 or not len(points) or classes.shape != points.shape[:1]:
        raise ValueError(f"points must be [N, 2] and classes [N]; got {list(points.shape)} and {list(classes.shape)}")
    plane, classes = points.cpu().double(), classes.cpu()
    low, high = plane.aminmax(dim=0)
    margin = 0.4 * torch.where(high > low, high - low, 1)
    (left, bottom), (right, top) = (low - margin).tolist(), (high + margin).tolist()
    grid = torch.cartesian_prod(torch.linspace(bottom, top, resolution), torch.linspace(left, right, resolution))
    scores = model(grid.flip(1).to(points)).cpu()
    if scores.dim() != 2 or not 0 <= classes.min() <= classes.max() < scores.shape[1]:
        raise ValueError(f"model must give a score for each value in classes; it gave {list(scores.shape[1:])} a point")
    labels = _labels("labels", labels, scores.shape[1])
    ax = ax or _figure(5, 3.8).add_subplot()

    palette = _pyplot().get_cmap("tab10" if len(labels) <= 10 else "turbo", max(10, len(labels)))
    best, winner = scores.max(1, keepdim=True)
    colours = palette(winner.flatten().numpy())
    colours[:, 3] = 0.3 * ((scores == best).sum(1) == 1).numpy()
    ax.imshow(colours.reshape(resolution, resolution, 4), origin="lower", extent=(left, right, bottom, top))
    dots = [
        ax.scatter(plane[classes == index, 0], plane[classes == index, 1], 50, color=palette(index), edgecolors="black")
        for index in range(len(labels))
    ]
    ax.set_aspect("auto")
    ax.set_title(title, **AS_TYPED)
    _legend(ax, dots, labels)
    return ax


def _labels(name: str, labels: Sequence[str] | None, count: int, prefix: str = "") -> list[str]:
    if labels is None:
        return [f"{prefix}{index}" for index in range(count)]
    if len(labels) != count:
        raise ValueError(f"{name} must have {count} entries; got {len(labels)}")
    return [str(label) for label in labels]


def _legend(ax: "Axes", handles: Sequence[Any], labels: Sequence[str], title: str = "") -> None:
    # The labels are set afterwards, because a legend drops those that start with an underscore.
    legend = ax.legend(
        handles, [" "] * len(labels), title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TYPED)


def _figure(width: float, height: float) -> "Figure":
    return _pyplot().figure(figsize=(width, height), layout="constrained")


def _pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: install it, or tversky-kernels[plot]") from error
    return pyplot
