"""The picture of one score's shares."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.explain.drawing import AS_TYPED, add_legend, checked_labels, new_figure, show_image
from tversky_kernels.explain.shares import Shares
from tversky_kernels.functional import TopK

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which colour-blind readers can tell apart.
SHARE_COLOURS, BIAS_COLOUR = ("#009E73", "#E69F00", "#0072B2"), "#999999"
# Sizes are in inches, and text in characters.
BARS_WIDTH, ROW_HEIGHT, EXAMPLES_ROW_HEIGHT, TEXT_WIDTH = 6.0, 0.24, 0.55, 3.8
LINE_LENGTH, LINES = 60, 3


def plot_shares(
    shares: Shares,
    *,
    top: int = 10,
    names: tuple[str, str] = ("input", "prototype"),
    class_names: Sequence[str] | None = None,
    feature_names: Sequence[str] | None = None,
    examples: TopK | None = None,
    data: Any = None,
    title: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Bars for the `top` features with the largest shares of one score, one for all the others, and one for the bias.

    `examples` is from `top_examples`, and `data` holds the images or texts that its indices count over.
    """
    if shares.common.dim() != 1:
        raise ValueError(f"shares must be of one score; got a batch {list(shares.common.shape[:-1])}. Pass shares[i]")
    if top < 1:
        raise ValueError(f"top must be at least 1; got {top}")
    parts = torch.stack([shares.common, shares.a_only, shares.b_only]).cpu().double()
    feature_names = checked_labels("feature_names", feature_names, parts.shape[1], "feature ")
    order = parts.abs().sum(0).argsort(descending=True, stable=True)
    shown, others = order[:top].tolist(), order[top:]
    bars, labels = parts[:, shown], [feature_names[feature] for feature in shown]
    if len(others):
        bars = torch.cat([bars, parts[:, others].sum(1, keepdim=True)], 1)
        labels.append(f"{len(others)} other features" if len(others) > 1 else feature_names[int(others)])
    if bias := float(shares.bias) if shares.additive else 0.0:
        labels.append("bias")
    chosen, rival = (_class_name(index, class_names) for index in (shares.prototype, shares.versus))
    items = _items(examples, data, shown, features=parts.shape[1])
    ax = ax or _axes(len(labels), items)

    stacks = _stack(ax, bars, bias)
    ax.set_yticks(range(len(labels)), labels, **AS_TYPED)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    question, axis, kinds = _captions(shares, names, chosen, rival)
    ax.set_title(question if title is None else title, **AS_TYPED)
    ax.set_xlabel(axis, **AS_TYPED)
    sums = [f"{kind}: {part.sum():+.3g}" for kind, part in zip(kinds, parts, strict=True)]
    add_legend(ax, stacks, sums, title=f"all {parts.shape[1]} features", alignment="left", **_under_the_axis(ax))
    if any(items):
        _show_items(ax, items)
    return ax


def _class_name(index: Tensor | None, class_names: Sequence[str] | None) -> str | None:
    if index is None:
        return None
    if class_names is None:
        return f"class {int(index)}"
    if index >= len(class_names):
        raise ValueError(f"class_names has {len(class_names)} entries, but these shares are of class {int(index)}")
    return str(class_names[int(index)])


def _captions(
    shares: Shares, names: tuple[str, str], chosen: str | None, rival: str | None
) -> tuple[str, str, tuple[str, str, str]]:
    """The title, the axis's label, and the names of the three kinds of share."""
    (a, b), output = names, f"{float(shares.output):.3g}"
    if rival is None:
        whole = "the score" if shares.additive else "the ratio's denominator"
        kinds = "common", f"only in {a}", f"only in {b}"
        return "" if chosen is None else f"Why {chosen}?", f"share of {whole} (output {output})", kinds
    kinds = f"in {a}, and stronger in one {b}", f"in {a}, and missing from one {b}", f"not in {a}, but in a {b}"
    axis = f"share of the gap between their scores ({output})\n← for {rival}        for {chosen} →"
    return f"Why {chosen}, and not {rival}?", axis, kinds


def _axes(rows: int, items: list[list[Any]]) -> "Axes":
    if not any(items):
        return new_figure(BARS_WIDTH, 2.2 + ROW_HEIGHT * rows).add_subplot()
    width = max(TEXT_WIDTH if isinstance(row[0], str) else EXAMPLES_ROW_HEIGHT * len(row) for row in items if row)
    return new_figure(BARS_WIDTH + width, 2.2 + EXAMPLES_ROW_HEIGHT * rows).add_subplot()


def _stack(ax: "Axes", bars: Tensor, bias: float) -> list[Any]:
    """Draw bars [3, rows] outwards from zero, each row with its total, and give the three sets of bars."""
    rows, stacks = range(bars.shape[1]), []
    right = left = torch.zeros_like(bars[0])
    for widths, colour in zip(bars, SHARE_COLOURS, strict=True):
        starts = torch.where(widths < 0, left, right).tolist()
        stacks.append(ax.barh(rows, widths.tolist(), height=0.6, left=starts, color=colour))
        right, left = right + widths.clamp(min=0), left + widths.clamp(max=0)
    ends = list(zip(bars.sum(0).tolist(), right.tolist(), strict=True))
    if bias:
        ax.barh(len(rows), bias, height=0.6, color=BIAS_COLOUR)
        ends.append((bias, max(bias, 0)))
    for row, (total, end) in enumerate(ends):
        label = ax.annotate(f"{total:+.3g}", (end, row), (3, 0), textcoords="offset points", va="center", size="small")
        label.set_bbox({"color": ax.get_facecolor(), "pad": 1})
    ax.axvline(0, color="black", linewidth=0.8)
    ax.use_sticky_edges = False
    ax.margins(x=0.15)
    ax.locator_params("x", nbins=6)
    ax.spines[["top", "right"]].set_visible(False)
    return stacks


def _under_the_axis(ax: "Axes") -> dict[str, Any]:
    from matplotlib.transforms import ScaledTranslation

    inches = 0.45 + 0.17 * ax.get_xlabel().count("\n")
    shift = ScaledTranslation(0, -inches, ax.figure.dpi_scale_trans)
    return {"bbox_to_anchor": (0, 0), "bbox_transform": ax.transAxes + shift}


def _items(examples: TopK | None, data: Any, shown: list[int], features: int) -> list[list[Any]]:
    """For each shown feature, the texts or images of those examples that have it."""
    if (examples is None) != (data is None):
        raise ValueError("examples and data go together: the result of top_examples, and what its indices count over")
    if examples is None:
        return []
    values, indices = examples
    if indices.dim() != 2 or len(indices) != features:
        raise ValueError(f"examples must be [{features}, k], from the same layer; got {list(indices.shape)}")
    if indices.max() >= len(data):
        raise ValueError(f"examples has row {int(indices.max())}, but data has only {len(data)} rows")
    rows = getattr(data, "iloc", data)  # a pandas Series would look up its labels
    return [[_item(rows[row]) for row in indices[feature][values[feature] > 0].tolist()] for feature in shown]


def _item(item: Any) -> str | Tensor:
    """A text, or an image [C, H, W]."""
    item = item[0] if isinstance(item, tuple) else item
    if isinstance(item, str):
        return item
    if not hasattr(item, "shape") and not hasattr(item, "__array_interface__"):
        raise TypeError(f"data must hold texts or images; got {type(item).__name__}")
    image = item if isinstance(item, Tensor) else torch.from_numpy(np.array(item, dtype=np.float32))
    if image.dim() == 2:
        return image[None]
    if image.dim() == 3 and len(image) in (1, 3):
        return image
    if image.dim() == 3 and image.shape[2] in (1, 3):
        return image.permute(2, 0, 1)
    raise ValueError(f"an image in data must be [H, W], or have 1 or 3 channels; got {list(image.shape)}")


def _show_items(ax: "Axes", items: list[list[Any]]) -> None:
    """Beside each bar, and measured in inches so that the layout can make room."""
    from matplotlib.transforms import ScaledTranslation, blended_transform_factory

    inches = ax.figure.dpi_scale_trans + ScaledTranslation(1, 0, ax.transAxes)  # type: ignore[arg-type]
    beside, gap = blended_transform_factory(inches, ax.transData), 0.1
    ax.annotate("examples with most of the feature", (1, 1), (72 * gap, 2), "axes fraction", "offset points")
    ax.grid(axis="y", color="0.9")  # leads the eye from a bar to its examples
    ax.set_axisbelow(True)
    for row, row_items in enumerate(items):
        if row_items and isinstance(row_items[0], str):
            ax.text(gap, row, _lines(row_items), transform=beside, va="center", fontsize="small", **AS_TYPED)
            continue
        for place, image in enumerate(row_items):
            bounds = gap + place * EXAMPLES_ROW_HEIGHT, row - 0.45, 0.95 * EXAMPLES_ROW_HEIGHT, 0.9
            show_image(ax.inset_axes(bounds, transform=beside), image)


def _lines(texts: list[str]) -> str:
    cut = (text if len(text) < LINE_LENGTH - 2 else text[: LINE_LENGTH - 3] + "…" for text in texts)
    return textwrap.fill(" · ".join(cut), LINE_LENGTH, max_lines=LINES, placeholder=" …")
