"""Draw docs/images/model.png.

python -m docs.scripts.model_figure
"""

from pathlib import Path

import torch
from matplotlib import pyplot

import tversky_kernels as tk
from tversky_kernels.explain.plots import SHARE_COLOURS

a, b = torch.tensor([1.0, 3, 5, 0, 0]), torch.tensor([2.0, 1, 0, 4, 0])
common, a_only, b_only = (measure.item() for measure in tk.measures(a, b[None], None))
green, orange, blue = SHARE_COLOURS
figure, (bars, sets) = pyplot.subplots(1, 2, figsize=(9, 3.1), layout="constrained")

colours = [green if x and y else orange if x else blue for x, y in zip(a, b, strict=True)]
for sign, strengths in ((1, a), (-1, b)):
    drawn = bars.bar(range(1, 6), sign * strengths, color=colours)
    bars.bar_label(drawn, [f"{strength:g}" if strength else "" for strength in strengths], padding=2)
bars.axhline(0, color="black", linewidth=0.8)
bars.set_yticks([2.5, -2.5], ["a = relu(x·f)", "b = relu(y·f)"])
bars.set(xlabel="feature", ylim=(-5.2, 6.2), title="Each object has some features, with strengths")
bars.tick_params(length=0)
bars.spines[:].set_visible(False)

first, second = (pyplot.Circle((x, 0), 1, facecolor=colour) for x, colour in ((-0.55, orange), (0.55, blue)))
overlap = pyplot.Circle((0.55, 0), 1, facecolor=green)
for circle in (first, second, overlap):
    sets.add_patch(circle)
overlap.set_clip_path(first)
for x, text in (
    (-1, f"A − B\na_only\n{a_only:g}"),
    (0, f"A ∩ B\ncommon\n{common:g}"),
    (1, f"B − A\nb_only\n{b_only:g}"),
):
    sets.text(x, 0, text, ha="center", va="center", color="black" if x < 0 else "white", fontsize=11)
sets.text(0, -1.3, "score = θ·common − α·a_only − β·b_only", ha="center", fontsize=11)
sets.set(xlim=(-1.7, 1.7), ylim=(-1.4, 1.1), aspect="equal", title="The score weighs three measures")
sets.set_axis_off()
figure.savefig(Path(__file__).parents[1] / "images" / "model.png", dpi=90)
