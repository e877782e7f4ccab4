import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reference import binary as reference
from reference.continuous import best
from tversky_kernels import binary, use_backend

U, V = [1, 0, 1, 1, 0], [0, 1, 1, 1, 1]
TANIMOTO = {"theta": 1, "alpha": 1, "beta": 1, "model": "ratio"}


def members(positions, length=12):
    return [int(position in positions) for position in range(length)]


def vectors(rows, length, density=0.3):
    return torch.rand(rows, length) < density


def families(rows, length):
    """Sparse vectors in clusters, with copies, empty ones and a full one: near misses and ties for the bounds."""
    centres = vectors(6, length, 0.06)
    out = centres[torch.randint(6, (rows,))] ^ (torch.rand(rows, length) < 0.03 * torch.rand(rows, 1))
    out[rows // 2], out[-1], out[1], out[2] = out[0], False, False, True
    return out


@pytest.mark.parametrize(
    ("scalars", "model", "forward", "reverse"),
    [
        ((2, 1, 1), "contrast", 1, 1),
        ((1, 0, 0), "contrast", 2, 2),
        ((0, 0.5, 1), "contrast", -2.5, -2),
        ((2, 1, 1), "ratio", 4 / 7, 4 / 7),
    ],
)
def test_worked_values(backend, scalars, model, forward, reverse):
    u, v = torch.tensor(U), torch.tensor(V)
    assert binary.similarity(u, v, *scalars, model=model) == np.float32(forward)
    assert binary.similarity(v, u, *scalars, model=model) == np.float32(reverse)


def test_alpha_weighs_what_only_the_query_has(backend):
    query, target = torch.tensor(members({0, 1, 2})), members({0, 1, 3, 4, 5})
    assert binary.similarity(query, target, 1, 0.9, 0.1, model="ratio") == 0.625


@pytest.mark.parametrize("weighted", [False, True])
def test_ratio_is_zero_with_an_empty_set_and_one_with_itself(backend, weighted):
    u = vectors(5, 167)
    u[0] = False
    scores = binary.similarity(u, u, 0.7, 0.9, 0.1, model="ratio", weights=torch.rand(167) if weighted else None)
    assert scores[0].eq(0).all() and scores[:, 0].eq(0).all()
    assert scores.diagonal()[1:].eq(1).all()


@pytest.mark.parametrize(("common", "union", "threshold"), [(7, 10, 0.7), (4, 5, 0.8), (1, 10, 0.1), (3, 10, 0.1 * 3)])
def test_a_score_on_the_threshold_is_a_hit(backend, common, union, threshold):
    targets = torch.tensor([members(range(common - 1)), members(range(common))])
    assert binary.search(members(range(union)), targets, threshold, **TANIMOTO).columns.tolist() == [1]
    returned = binary.similarity(members(range(union)), targets, **TANIMOTO)[1]
    assert binary.search(members(range(union)), targets, returned, **TANIMOTO).columns.tolist() == [1]


@pytest.mark.parametrize("length", [1, 63, 65, 167, 881, 2048])
@pytest.mark.parametrize(("rows", "weighted"), [(1, False), (5, False), (67, False), (5, True)])
def test_scores_are_float64_rounded_once(backend, length, rows, weighted):
    u, v, weights = vectors(rows, length), vectors(71, length), torch.randint(9, (length,)) / 8 if weighted else None
    for model in "contrast", "ratio":
        expected = reference.similarity(u, v, 0.75, 0.25, 0.625, model=model, weights=weights).float()
        assert torch.equal(binary.similarity(u, v, 0.75, 0.25, 0.625, model=model, weights=weights), expected)


def test_a_small_weight_survives_beside_a_large_one(backend):
    assert binary.similarity(torch.tensor([1, 1]), [1, 0], 0, 1, 1, weights=[1e30, 3]) == -3


def test_a_single_vector_drops_its_axis(backend):
    u, v = vectors(3, 9), vectors(4, 9)
    scores = binary.similarity(u, v)
    assert torch.equal(binary.similarity(u[1], v), scores[1])
    assert torch.equal(binary.similarity(u, v[2]), scores[:, 2])
    assert torch.equal(binary.topk(u[1], v, 2).indices, best(scores[1], 2)[1])


def test_no_vectors(backend):
    none, v = vectors(0, 9), vectors(4, 9)
    assert binary.similarity(none, v).shape == (0, 4)
    assert binary.topk(none, v, 2).indices.shape == (0, 2)
    assert [len(part) for part in binary.search(v, none, 0)] == [0, 0, 0]


@pytest.mark.parametrize("weighted", [False, True])
def test_scalars_and_weights_get_gradients(backend, weighted):
    u, v = vectors(4, 70), vectors(5, 70)
    u[0] = v[0] = False
    inputs = [torch.tensor([x], requires_grad=True) for x in (0.9, 0.3, 0.6)]
    weights = torch.rand(70, requires_grad=True) if weighted else None
    leaves = inputs + [weights] * weighted
    got, expected = (
        torch.autograd.grad(module.similarity(u, v, *inputs, model="ratio", weights=weights).sum(), leaves)
        for module in (binary, reference)
    )
    torch.testing.assert_close(got, expected)


def test_autocast_does_not_round_the_counts(backend):
    u = vectors(3, 2048, 0.7)
    with torch.autocast(u.device.type):
        assert binary.search(u, u, 1.0, **TANIMOTO).values.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("error::UserWarning")
def test_inside_compile_and_func_grad():
    assert torch.compile(lambda u: binary.similarity(u, V, 2, 1, 1) + 1, backend="eager")(torch.tensor(U)) == 2
    assert torch.func.grad(lambda theta: binary.similarity(U, V, theta))(torch.tensor(1.0)) == 2


def assert_searches_agree(u, v, k, scalars, **options):
    scores = reference.similarity(u, v, *scalars, **options)
    for got, expected in zip(binary.topk(u, v, k, *scalars, **options), best(scores.float(), k), strict=True):
        assert torch.equal(got, expected)
    for threshold in scores.flatten().sort().values[[0, scores.numel() // 2, -(scores.numel() // 20) - 1, -1]].tolist():
        rows, columns, values = reference.hits(scores, threshold)
        got = binary.search(u, v, threshold, *scalars, **options)
        assert torch.equal(got.rows, rows) and torch.equal(got.columns, columns)
        assert torch.equal(got.values, values.float())


@pytest.mark.parametrize("model", ["contrast", "ratio"])
@pytest.mark.parametrize("weighted", [False, True])
def test_topk_and_search_across_blocks(small_blocks, model, weighted):
    v = families(40, 70)
    weights = torch.randint(5, (70,)) / 4 if weighted else None
    assert_searches_agree(v[:18], v, 7, (1, 0.75, 0.25), model=model, weights=weights)


SCALAR = st.sampled_from([0, 0.125, 0.5, 1, 3, -0.25, -1, 1024])


@given(scalars=st.tuples(SCALAR, SCALAR, SCALAR), seed=st.integers(0, 99))
@pytest.mark.parametrize("model", ["contrast", "ratio"])
@pytest.mark.parametrize(("queries", "length"), [(17, 100), (2, 600)])
def test_pruning_drops_no_hit(two_threads, model, queries, length, scalars, seed):
    torch.manual_seed(seed)
    v = families(1100, length)
    assert_searches_agree(v[:queries], v, 9, scalars, model=model)


def test_search_with_more_hits_than_its_first_room(two_threads, monkeypatch):
    monkeypatch.setattr("tversky_kernels.backends.cpu.binary.FIRST_ROOM", 10)
    v = families(3000, 64)
    assert_searches_agree(v[:12], v, 3000, (1, 1, 1), model="ratio")


def test_equal_scores_rank_by_index(backend):
    assert binary.topk(U, torch.tensor([V, U, V, U, V]), 4, **TANIMOTO).indices.tolist() == [1, 3, 0, 2]


def test_ten_million_targets(two_threads):
    packed = np.broadcast_to(np.uint8([1, 0, 0, 0, 0, 0, 0, 0]), (10_000_000, 8)).copy()
    planted = [5, 4_999_999, 9_999_999]
    packed[planted, 1] = 7
    targets, query = binary.from_bytes(packed), binary.from_bytes(packed[5])
    assert binary.topk(query, targets, 4, **TANIMOTO).indices.tolist() == [*planted, 0]
    assert binary.search(query, targets, 0.9, **TANIMOTO).columns.tolist() == planted


def test_searched_fingerprints_take_under_a_fifth_more_than_their_bits():
    targets = binary.pack(vectors(100, 2048))
    with use_backend("cpu"):
        binary.topk(targets[0], targets, 1)
    assert 100 * 256 < targets.nbytes < 100 * 256 * 1.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: binary.similarity(U, [1, 0]), "u has 5 positions, but v has 2"),
        (lambda: binary.similarity(U, V, weights=[1, 2]), r"weights must be \[5\]"),
        (lambda: binary.similarity(U, V, weights=[1, 1, -1, 1, 1]), "not negative"),
        (lambda: binary.similarity(U, V, weights=[1, 1, np.nan, 1, 1]), "finite"),
        (lambda: binary.similarity(U, V, model="dice"), "model must be one of"),
        (lambda: binary.similarity(U, V, np.inf), "theta must be finite"),
        (lambda: binary.topk(U, [V, V], 3), "k must be from 0 to the number of targets, 2"),
        (lambda: binary.search(U, [[V]], 1), "v must be one vector or"),
        (lambda: binary.search(U, V, np.nan), "threshold"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
