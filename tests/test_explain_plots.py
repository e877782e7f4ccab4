import subprocess
import sys

import pytest
import torch
from matplotlib import pyplot

import tversky_kernels as tk
from tests.test_explain import A, B, on_coordinates

# The first is not valid mathematics, so drawing it as such raises. A legend would drop the last.
AWKWARD = [r"$\nonsense{$", "$5 to $6", "_private"]
POINTS, CLASSES = torch.tensor([[-1.0, 0.0], [1.0, 10.0]]), torch.tensor([0, 1])


@pytest.fixture(autouse=True)
def headless():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def shares():
    return tk.explain.pair(on_coordinates(5, theta=2, alpha=1, beta=0.5, scale=1), A, B)


def drawn_as_typed(figure):
    figure.canvas.draw()
    return {text.get_text() for text in figure.findobj(pyplot.Text) if not text.get_parse_math()}


def test_bars_are_the_largest_shares(shares):
    ax = tk.explain.plot_shares(shares, top=3)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["feature 1", "feature 2", "feature 0"]
    assert [[bar.get_width() for bar in bars] for bars in ax.containers] == [[6, 0, 4], [0, -5, 0], [0, 0, 0]]
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend == ["common: +10", "only in input: -5", "only in prototype: -2"]


def test_labels_are_drawn_as_typed(shares):
    ax = tk.explain.plot_shares(shares, feature_names=[*AWKWARD, "d", "e"], names=AWKWARD[:2], title="$a$")
    assert {*AWKWARD, "$a$", "only in $5 to $6: -2"} <= drawn_as_typed(ax.figure)
    assert set(AWKWARD) <= drawn_as_typed(tk.explain.plot_prototypes(torch.rand(3, 4, 4), AWKWARD))
    ax = tk.explain.plot_regions(torch.nn.Linear(2, 3), POINTS, CLASSES, AWKWARD, title="$a$")
    assert {*AWKWARD, "$a$"} <= drawn_as_typed(ax.figure)


@pytest.mark.parametrize("channels", [1, 3])
def test_prototypes_are_stretched_to_their_range(channels):
    images = torch.randn(5, channels, 4, 6, requires_grad=True)
    figure = tk.explain.plot_prototypes(images, columns=2)
    assert len(figure.axes) == 5
    image = images[4].detach()
    expected = ((image - image.min()) / (image.max() - image.min())).permute(1, 2, 0).squeeze(-1)
    torch.testing.assert_close(torch.tensor(figure.axes[4].images[0].get_array()), expected)


def test_regions_take_their_points_colours_and_ties_stay_white():
    def by_first_coordinate(x):
        return torch.stack([(-x[:, 0] - 0.5).relu(), (x[:, 0] - 0.5).relu()], 1)

    ax = tk.explain.plot_regions(by_first_coordinate, POINTS, CLASSES, resolution=9)
    pixels = ax.images[0].get_array()
    assert (pixels[:, 0, :3] == ax.collections[0].get_facecolor()[0, :3]).all()
    assert (pixels[:, -1, :3] == ax.collections[1].get_facecolor()[0, :3]).all()
    assert pixels[0, :, 3].nonzero()[0].tolist() == [0, 1, 2, 6, 7, 8]


def test_bad_input_is_named_and_opens_no_figure(shares):
    with pytest.raises(ValueError, match=r"shares\[i\]"):
        tk.explain.plot_shares(tk.explain.pair(on_coordinates(5), A[None], B))
    with pytest.raises(ValueError, match="feature_names must have 5"):
        tk.explain.plot_shares(shares, feature_names=["one"])
    with pytest.raises(ValueError, match="images must be"):
        tk.explain.plot_prototypes(torch.rand(3, 784))
    with pytest.raises(ValueError, match="points must be"):
        tk.explain.plot_regions(torch.nn.Linear(3, 2), torch.rand(2, 3), CLASSES)
    with pytest.raises(ValueError, match="a score for each value in classes"):
        tk.explain.plot_regions(torch.nn.Linear(2, 1), POINTS, CLASSES)
    assert not pyplot.get_fignums()


def test_only_drawing_needs_matplotlib():
    script = (
        "import sys; sys.modules['matplotlib'] = None\n"
        "import torch, tversky_kernels as tk\n"
        "tk.explain.plot_prototypes(torch.rand(1, 2, 2))"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: plots need matplotlib" in finished.stderr.splitlines()[-1]
