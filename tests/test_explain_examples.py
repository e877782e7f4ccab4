import weakref

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import tversky_kernels as tk
from reference import continuous as reference
from tests.test_explain import on_coordinates

FORMS = {
    "uneven batches": lambda x: x.split([3, 0, 50, 1, 6]),
    "rows": iter,
    "one tensor": lambda x: x,
    "sequences": lambda x: x.view(3, 4, 5, -1).unbind(),
    "float64 arrays": lambda x: (part.double().numpy() for part in x.split(7)),
    "a DataLoader with labels": lambda x: DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=8),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_best_rows_come_first_and_ties_go_to_the_lower_row(form):
    x = torch.randint(-4, 5, (60, 5)).float()
    found = tk.explain.top_examples(on_coordinates(5), FORMS[form](x))
    torch.testing.assert_close(tuple(found), reference.best(x.T, 9))


def test_rows_are_ranked_as_the_layer_sees_them():
    layer, x = tk.TverskyProjection(6, 3, 19, normalize=True), torch.randn(60, 6, requires_grad=True)
    found = tk.explain.top_examples(layer, x.split(7), k=4)
    torch.testing.assert_close(tuple(found), reference.best(reference.project(x, layer.features, True).T, 4))
    assert not found.values.requires_grad


def test_places_that_no_row_fills():
    values, indices = tk.explain.top_examples(on_coordinates(1), [torch.tensor([[-2.0], [3.0]])], k=3)
    assert (values.tolist(), indices.tolist()) == ([[3, -2, -torch.inf]], [[1, 0, -1]])


def test_one_batch_is_held_at_a_time(monkeypatch):
    layer, watched, alive = tk.TverskySimilarity(6, 19), [], []

    def watch(tensor):
        watched.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def batches():
        for _ in range(5):
            alive.append(sum(storage() is not None for storage in watched))
            yield watch(torch.randn(100, 6))

    projections = layer.projections
    monkeypatch.setattr(layer, "projections", lambda x: watch(projections(x)))
    found = tk.explain.top_examples(layer, batches())
    assert len(watched) == 10 and alive == [0] * 5
    assert found.values.untyped_storage().nbytes() == 19 * 9 * 4


@pytest.mark.parametrize(
    ("batches", "k", "error", "message"),
    [
        ([torch.ones(3, 5)], 0, ValueError, "k must be"),
        (iter([]), 9, ValueError, "no rows"),
        ([torch.ones(3, 10)], 9, ValueError, r"\[\.\.\., 5\].*encoder"),
        ([torch.ones(3, 5, dtype=torch.int64)], 9, ValueError, "int64"),
        ([["a text"]], 9, TypeError, "got str"),
        ([torch.ones(3, 5), torch.tensor([[1.0], [torch.nan]]).expand(2, 5)], 9, ValueError, "row 4 .* NaN"),
    ],
)
def test_bad_input_is_named(batches, k, error, message):
    with pytest.raises(error, match=message):
        tk.explain.top_examples(on_coordinates(5), batches, k)
