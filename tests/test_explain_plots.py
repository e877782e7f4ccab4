import subprocess
import sys

import pandas
import pytest
import torch
from matplotlib import pyplot
from PIL import Image
from torch.utils.data import TensorDataset

import tversky_kernels as tk
from tests.test_explain import A, B, head, on_coordinates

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


def rows_of(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_bars_are_the_largest_shares_and_then_the_rest(shares):
    ax = tk.explain.plot_shares(shares, top=2)
    assert rows_of(ax) == ["feature 1", "feature 2", "3 other features"]
    assert [[bar.get_width() for bar in bars] for bars in ax.containers] == [[6, 0, 4], [0, -5, 0], [0, 0, -2]]
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend == ["common: +10", "only in input: -5", "only in prototype: -2"]


@pytest.mark.parametrize(("versus", "model"), [(None, "contrast"), (1, "contrast"), (1, "ratio")])
def test_the_bars_add_up_to_the_output(versus, model):
    shares = tk.explain.prediction(head(model=model), torch.randn(6, dtype=torch.float64), 0, versus=versus)
    ax = tk.explain.plot_shares(shares, top=3)
    assert rows_of(ax)[3:] == ["16 other features", "bias"]
    assert sum(bar.get_width() for bars in ax.containers for bar in bars) == pytest.approx(shares.output)


def test_the_title_names_the_classes():
    layer, x = tk.TverskyProjection(5, 3, 8), A
    one, gap = tk.explain.prediction(layer, x, 2), tk.explain.prediction(layer, x, 0, versus=1)
    assert tk.explain.plot_shares(one).get_title() == "Why class 2?"
    ax = tk.explain.plot_shares(gap, class_names=AWKWARD)
    assert f"Why {AWKWARD[0]}, and not {AWKWARD[1]}?" in drawn_as_typed(ax.figure)
    assert ax.get_xlabel().endswith(f"← for {AWKWARD[1]}        for {AWKWARD[0]} →")
    with pytest.raises(ValueError, match="class_names has 2 entries"):
        tk.explain.plot_shares(one, class_names=AWKWARD[:2])


@pytest.fixture
def examples():
    """Feature 1 has rows 2 and 0, and feature 2 has row 1 alone."""
    x = torch.tensor([[0.0, 1, 0, 0, 0], [0, -1, 1, 0, 0], [0, 2, -1, 0, 0]])
    return tk.explain.top_examples(on_coordinates(5), [x], k=4)


@pytest.mark.parametrize("data", [AWKWARD, pandas.Series(AWKWARD, index=[2, 0, 1])], ids=["list", "Series"])
def test_texts_that_have_a_feature_stand_beside_its_bar(shares, examples, data):
    ax = tk.explain.plot_shares(shares, top=2, examples=examples, data=data)
    assert {f"{AWKWARD[2]} · {AWKWARD[0]}", AWKWARD[1]} <= drawn_as_typed(ax.figure)
    assert [text.get_position()[1] for text in ax.texts if text.get_text() == AWKWARD[1]] == [1]


def test_long_texts_stay_in_the_picture(shares, examples):
    ax = tk.explain.plot_shares(shares, top=2, examples=examples, data=["word " * 500, "x" * 500, "two\nlines " * 99])
    ax.figure.canvas.draw()
    assert all(ax.figure.bbox.contains(*text.get_window_extent().max) for text in ax.texts)


@pytest.mark.parametrize(
    "held",
    [
        lambda images: images,
        lambda images: images.permute(0, 2, 3, 1).numpy(),
        lambda images: TensorDataset(images, torch.zeros(3)),
        lambda images: [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images],
    ],
    ids=["tensor", "channels last", "labelled", "PIL"],
)
def test_images_that_have_a_feature_stand_beside_its_bar(shares, examples, held):
    images = torch.randint(2, (3, 3, 4, 6), dtype=torch.uint8)
    ax = tk.explain.plot_shares(shares, top=2, examples=examples, data=held(images))
    ax.figure.canvas.draw()
    for inset, image, row in zip(ax.child_axes, images[[2, 0, 1]], (0, 0, 1), strict=True):
        assert (inset.images[0].get_array() == image.permute(1, 2, 0).numpy()).all()
        assert inset.bbox.y0 < ax.transData.transform((0, row))[1] < inset.bbox.y1
        assert ax.bbox.x1 < inset.bbox.x0 < inset.bbox.x1 < ax.figure.bbox.x1


def test_examples_that_do_not_fit_are_named(shares, examples):
    for options, message in [
        ({"examples": examples}, "go together"),
        ({"examples": examples, "data": AWKWARD[:2]}, "only 2 rows"),
        ({"examples": tk.TopK(*(part[:4] for part in examples)), "data": AWKWARD}, "same layer"),
        ({"examples": examples, "data": torch.rand(3, 784)}, "an image in data"),
        ({"examples": examples, "data": [{"text": "a"}] * 3}, "texts or images; got dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tk.explain.plot_shares(shares, **options)
    assert not pyplot.get_fignums()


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
