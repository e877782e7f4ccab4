"""What all the plots use. Only drawing one imports matplotlib."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Without this, matplotlib reads text between dollar signs as mathematics.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def checked_labels(name: str, labels: Sequence[str] | None, count: int, prefix: str = "") -> list[str]:
    if labels is None:
        return [f"{prefix}{index}" for index in range(count)]
    if len(labels) != count:
        raise ValueError(f"{name} must have {count} entries; got {len(labels)}")
    return [str(label) for label in labels]


def add_legend(ax: "Axes", handles: Sequence[Any], labels: Sequence[str], **placement: Any) -> None:
    # The labels are set afterwards, because a legend drops those that start with an underscore.
    legend = ax.legend(handles, [" "] * len(labels), loc="upper left", frameon=False, **placement)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **AS_TYPED)


def show_image(ax: "Axes", image: Tensor) -> None:
    """Draw [C, H, W], stretched to its own range."""
    image = image.detach().cpu().float()
    stretched = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-30)
    ax.imshow(stretched.permute(1, 2, 0).numpy(), cmap="gray", vmin=0, vmax=1)
    ax.set_axis_off()


def new_figure(width: float, height: float) -> "Figure":
    return pyplot().figure(figsize=(width, height), layout="constrained")


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: install it, or tversky-kernels[plot]") from error
    return pyplot
