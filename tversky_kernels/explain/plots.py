"""Pictures of prototypes and decision regions."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tversky_kernels.explain.drawing import AS_TYPED, add_legend, checked_labels, new_figure, pyplot, show_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure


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
    labels, columns = checked_labels("labels", labels, len(images)), min(columns, len(images))
    rows = -(-len(images) // columns)
    figure = figure or new_figure(columns, 1.25 * rows)
    for place, (image, label) in enumerate(zip(images, labels, strict=True), start=1):
        ax = figure.add_subplot(rows, columns, place)
        show_image(ax, image)
        ax.set_title(label, fontsize="medium", **AS_TYPED)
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
    labels = checked_labels("labels", labels, scores.shape[1])
    ax = ax or new_figure(5, 3.8).add_subplot()

    palette = pyplot().get_cmap("tab10" if len(labels) <= 10 else "turbo", max(10, len(labels)))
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
    add_legend(ax, dots, labels, bbox_to_anchor=(1, 1))
    return ax
