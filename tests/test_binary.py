import pickle
import signal
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reference import binary as reference
from reference.continuous import best
from tversky_kernels import binary, use_backend
from tversky_kernels.backends.binary import Engine
from tversky_kernels.core.blocks import slices

U, V = [1, 0, 1, 1, 0], [0, 1, 1, 1, 1]
TANIMOTO = {"model": "tanimoto"}


def named(*scalars):
    return dict(zip(("theta", "alpha", "beta"), scalars, strict=True))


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
    assert binary.similarity(u, v, **named(*scalars), model=model) == np.float32(forward)
    assert binary.similarity(v, u, **named(*scalars), model=model) == np.float32(reverse)


def test_alpha_weighs_what_only_the_query_has(backend):
    query, target = torch.tensor(members({0, 1, 2})), members({0, 1, 3, 4, 5})
    assert binary.similarity(query, target, alpha=0.9, beta=0.1, model="ratio") == 0.625


@pytest.mark.parametrize("weighted", [False, True])
def test_ratio_is_zero_with_an_empty_set_and_one_with_itself(backend, weighted):
    u = vectors(5, 167)
    u[0] = False
    scores = binary.similarity(
        u, u, **named(0.7, 0.9, 0.1), model="ratio", weights=torch.rand(167) if weighted else None
    )
    assert scores[0].eq(0).all() and scores[:, 0].eq(0).all()
    assert scores.diagonal()[1:].eq(1).all()


@pytest.mark.parametrize(("common", "union", "threshold"), [(7, 10, 0.7), (4, 5, 0.8), (1, 10, 0.1), (3, 10, 0.1 * 3)])
def test_a_score_on_the_threshold_is_a_hit(backend, common, union, threshold):
    targets = torch.tensor([members(range(common - 1)), members(range(common))])
    assert binary.search(members(range(union)), targets, threshold, **TANIMOTO).columns.tolist() == [1]
    returned = binary.similarity(members(range(union)), targets, **TANIMOTO)[1]
    assert binary.search(members(range(union)), targets, returned, **TANIMOTO).columns.tolist() == [1]


@pytest.mark.parametrize("length", [1, 63, 65, 167, 881, 2048])
@pytest.mark.parametrize(("rows", "weighted"), [(1, False), (5, False), (67, False), (5, True), (11, True)])
def test_scores_are_float64_rounded_once(backend, length, rows, weighted):
    u, v, weights = vectors(rows, length), vectors(71, length), torch.randint(9, (length,)) / 8 if weighted else None
    for model in "contrast", "ratio":
        expected = reference.similarity(u, v, 0.75, 0.25, 0.625, model=model, weights=weights).float()
        assert torch.equal(binary.similarity(u, v, **named(0.75, 0.25, 0.625), model=model, weights=weights), expected)


def test_a_small_weight_survives_beside_a_large_one(backend):
    assert binary.similarity(torch.tensor([1, 1]), [1, 0], **named(0, 1, 1), weights=[1e30, 3]) == -3
    assert binary.similarity(torch.ones(9, 2), [1, 0], **named(0, 1, 1), weights=[1e30, 3]).eq(-3).all()


def test_a_single_vector_drops_its_axis(backend):
    u, v = vectors(3, 9), vectors(4, 9)
    scores = binary.similarity(u, v)
    assert torch.equal(binary.similarity(u[1], v), scores[1])
    assert torch.equal(binary.similarity(u, v[2]), scores[:, 2])
    assert torch.equal(binary.topk(u[1], v, 2, model="contrast").indices, best(scores[1], 2)[1])


def test_no_vectors(backend):
    none, v = vectors(0, 9), vectors(4, 9)
    assert binary.similarity(none, v).shape == (0, 4)
    assert binary.topk(none, v, 2, **TANIMOTO).indices.shape == (0, 2)
    assert [len(part) for part in binary.search(v, none, 0, **TANIMOTO)] == [0, 0, 0]


def test_an_empty_list_is_no_vectors(backend):
    assert binary.similarity(U, []).shape == (0,) and binary.similarity([], [U, V]).shape == (0, 2)
    assert [len(part) for part in binary.search(U, [], 0, **TANIMOTO)] == [0, 0, 0]
    assert binary.topk([], [U, V], 1, **TANIMOTO).indices.shape == (0, 1)
    assert binary.neighbors([], k=2, **TANIMOTO).shape == (0, 0)


def test_named_models(backend):
    assert binary.similarity(U, V, model="tanimoto") == np.float32(2 / 5)
    assert binary.similarity(U, V, model="dice") == np.float32(4 / 7)


@pytest.mark.parametrize("form", [list, np.array])
def test_host_data_goes_to_the_backend(backend, form):
    assert binary.topk(form(U), form([V, U]), 1, **TANIMOTO, where=form([True, True])).indices.tolist() == [1]
    assert binary.search(form(U), form([V, U]), 0.5, **TANIMOTO, weights=form([1] * 5)).columns.tolist() == [1]


@pytest.mark.parametrize("weighted", [False, True])
def test_scalars_and_weights_get_gradients(backend, weighted):
    u, v = vectors(4, 70), vectors(5, 70)
    u[0] = v[0] = False
    inputs = [torch.tensor([x], requires_grad=True) for x in (0.9, 0.3, 0.6)]
    weights = torch.rand(70, requires_grad=True) if weighted else None
    leaves = inputs + [weights] * weighted
    got, expected = (
        torch.autograd.grad(module.similarity(u, v, **named(*inputs), model="ratio", weights=weights).sum(), leaves)
        for module in (binary, reference)
    )
    torch.testing.assert_close(got, expected)


def test_autocast_does_not_round_the_counts(backend):
    u = vectors(3, 2048, 0.7)
    with torch.autocast(u.device.type):
        assert binary.search(u, u, 1.0, **TANIMOTO).values.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("error::UserWarning")
def test_inside_compile_and_func_grad():
    assert torch.compile(lambda u: binary.similarity(u, V, **named(2, 1, 1)) + 1, backend="eager")(torch.tensor(U)) == 2
    assert torch.func.grad(lambda theta: binary.similarity(U, V, theta=theta))(torch.tensor(1.0)) == 2


def assert_same(got, expected):
    assert all(torch.equal(x, y.to(x.dtype)) for x, y in zip(got, expected, strict=True))


def assert_searches_agree(u, v, k, scalars, where=None, form=binary.pack, **options):
    scores, options = reference.similarity(u, v, *scalars, **options), options | named(*scalars) | {"where": where}
    u, v, allowed = form(u), form(v), torch.ones_like(scores, dtype=torch.bool) & (True if where is None else where)
    assert_same(binary.topk(u, v, k, **options), reference.topk(scores, k, allowed))
    for threshold in scores.flatten().sort().values[[0, scores.numel() // 2, -(scores.numel() // 20) - 1, -1]].tolist():
        expected = reference.hits(scores.masked_fill(~allowed, torch.nan), threshold)
        assert_same(binary.search(u, v, threshold, **options), expected)
    reaching = scores.float() >= torch.tensor(threshold / 2, dtype=torch.float32)
    assert_same(binary.topk(u, v, k, threshold=threshold / 2, **options), reference.topk(scores, k, allowed & reaching))


def sparse(x):
    return binary.pack(x).sparse()


forms = pytest.mark.parametrize("form", [binary.pack, sparse])


@pytest.fixture
def indexed(monkeypatch, two_threads):
    """The CPU searches any library by its index, and stops often for room and for Ctrl-C."""
    monkeypatch.setattr("tversky_kernels.backends.cpu.binary.MANY_TARGETS", 1)
    monkeypatch.setattr("tversky_kernels.backends.cpu.harvest.FIRST_ROOM", 10)
    monkeypatch.setattr("tversky_kernels.backends.cpu.harvest.WORK_A_CALL", 3000)
    monkeypatch.setattr("tversky_kernels.backends.cpu.columns.LISTED", 80)
    with use_backend("cpu"):
        yield


@pytest.mark.parametrize(
    ("form", "model", "weighted", "share"),
    [
        (binary.pack, "contrast", False, None),
        (binary.pack, "ratio", False, 0.6),
        (binary.pack, "ratio", True, None),
        (binary.pack, "contrast", True, 0.1),
        (sparse, "contrast", False, 0.6),
        (sparse, "ratio", True, None),
    ],
)
def test_topk_and_search_across_blocks(small_blocks, form, model, weighted, share):
    v, where = families(40, 70), share and torch.rand(40) < share
    weights = torch.randint(5, (70,)) / 4 if weighted else None
    assert_searches_agree(v[:18], v, 7, (1, 0.75, 0.25), where, form, model=model, weights=weights)


SCALAR = st.sampled_from([0, 0.125, 0.5, 1, 3, -0.25, -1, 1024])


@settings(max_examples=12)
@given(scalars=st.tuples(SCALAR, SCALAR, SCALAR), seed=st.integers(0, 99))
@pytest.mark.parametrize("model", ["contrast", "ratio"])
@pytest.mark.parametrize(("form", "queries", "targets", "length"), [(binary.pack, 9, 300, 600), (sparse, 9, 300, 100)])
def test_pruning_drops_no_hit(indexed, form, model, queries, targets, length, scalars, seed):
    torch.manual_seed(seed)
    v, where = families(targets, length), torch.rand(targets) < 0.5 if seed % 3 == 1 else None
    weights = torch.randint(5, (length,)) / 4 if form is sparse and seed % 2 else None
    assert_searches_agree(v[:queries], v, 9, scalars, where, form, model=model, weights=weights)


@pytest.mark.parametrize(("queries", "masked"), [(1, False), (5, True)])
def test_a_library_of_many_tiles(indexed, queries, masked):
    v = families(21_000, 40)
    where = torch.rand(len(v)) < 0.01 if masked else None
    assert_searches_agree(v[3 : 3 + queries], v, 300, (1, 0.75, 0.25), where, model="ratio")


@pytest.mark.parametrize("scalars", [(1, 1, 1), (0.75, 3, 1 / 64), (1, 1 + 2**-20, 0.5)])
def test_many_pairs_are_counted_by_position(two_threads, scalars):
    u, v = families(70, 130), torch.cat((families(2000, 130), vectors(100, 130, 0.9)))
    got, expected = (module.similarity(u, v, **named(*scalars), model="ratio") for module in (binary, reference))
    assert torch.equal(got, expected.float())


@pytest.mark.parametrize("weighted", [False, True])
def test_a_score_is_the_same_in_every_call(indexed, weighted):
    """These scalars cancel to nearly 0, where the last bit of a float64 shows."""
    options = named(0.3, 0.1, 0.2) | {"model": "contrast", "weights": [0.1] * 40 if weighted else None}
    u, v = vectors(64, 40, 0.5), binary.pack(vectors(200, 40, 0.5))
    scores = binary.similarity(u, v, **options)
    assert torch.equal(binary.similarity(u[:3], v, **options), scores[:3]) and (scores[:3].abs() < 1e-9).any()
    assert torch.equal(binary.search(u[:3], v, -99, **options).values, scores[:3].flatten())


@forms
def test_a_mask_that_allows_nothing(backend, form):
    u, v, where = form(torch.tensor(U)), form(torch.tensor([U, V])), [False, False]
    assert [x.tolist() for x in binary.topk(u, v, 1, where=where, **TANIMOTO)] == [[-torch.inf], [-1]]
    assert len(binary.search(u, v, 0, where=where, **TANIMOTO).rows) == 0


def test_the_nearest_other(backend):
    assert binary.neighbors([[1, 0], [1, 0], [1, 1]], k=1, **TANIMOTO).columns.tolist() == [1, 0, 0]


def assert_neighbors_agree(v, form, threshold, k, scalars):
    expected = reference.neighbors(reference.similarity(v, v, *scalars, model="ratio"), threshold, k)
    assert_same(binary.neighbors(form(v), threshold, k, **named(*scalars), model="ratio"), expected)


NEIGHBORS = [
    (0.3, None, (1, 1, 1)),
    (0, None, (1, 1, 1)),
    (0.5, None, (1, 1, 0)),
    (0.3, 2, (1, 1, 0)),
    (None, 99, (1, 1, 1)),
]


@pytest.mark.parametrize(("threshold", "k", "scalars"), NEIGHBORS)
def test_neighbors_across_blocks(small_blocks, threshold, k, scalars):
    assert_neighbors_agree(families(24, 70), binary.pack, threshold, k, scalars)


@forms
@pytest.mark.parametrize(("threshold", "k", "scalars"), NEIGHBORS)
def test_neighbors_by_the_index(indexed, form, threshold, k, scalars):
    assert_neighbors_agree(families(150, 70), form, threshold, k, scalars)


@forms
def test_a_library_against_itself_finds_each_vector_too(indexed, form):
    v = families(30, 70)
    library, expected = form(v), reference.hits(reference.similarity(v, v, 1, 1, 1, model="ratio"), 0.3)
    assert_same(binary.search(library, library, 0.3, **TANIMOTO), expected)


def test_neighbors_across_tiles(two_threads):
    library = binary.pack(vectors(4200, 24))
    rows, columns, values = reference.hits(binary.similarity(library, library, **TANIMOTO).fill_diagonal_(0), 0.7)
    assert_same(binary.neighbors(library, 0.7, **TANIMOTO), (rows, columns, values))
    assert len(rows) > 1000


def test_a_symmetric_self_search_scores_half_the_pairs(monkeypatch):
    scored, hits = [], Engine.hits
    monkeypatch.setattr(Engine, "cuts", lambda self, whole, targets: (slices(targets, 10),) * 2)
    monkeypatch.setattr(Engine, "hits", lambda *args: scored.append(1) or hits(*args))
    with use_backend("torch"):
        binary.neighbors(vectors(100, 8), 0.9, **TANIMOTO)
    assert len(scored) == 55


def test_hits_as_a_matrix():
    hits = binary.search([U, V, [0] * 5], [V, U, V, [1] * 5], 0.7, **TANIMOTO, where=[True, True, True, False])
    assert hits.to_scipy().format == "csr"
    for same in hits, pickle.loads(pickle.dumps(hits)), hits._replace(values=hits.values.clone()):
        assert same.to_scipy().toarray().tolist() == [[0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]
    assert binary.search([0] * 5, [U, V], 0, **TANIMOTO).to_scipy().nnz == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda bits: binary.topk(bits, bits, 10, **TANIMOTO),
        lambda bits: binary.neighbors(bits, 0.45, **TANIMOTO),
        lambda bits: binary.search(bits, bits, 0.9, weights=torch.ones(bits.n_bits), **TANIMOTO),
    ],
)
def test_ctrl_c_stops_a_long_call(call):
    bits = binary.from_bytes(torch.randint(256, (40_000, 1024), dtype=torch.uint8), bitorder="little")
    call(bits[:1100])
    started = time.process_time()
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)  # processor time, so that a busy machine changes nothing
    try:
        with pytest.raises(KeyboardInterrupt):
            call(bits)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert time.process_time() - started < 0.3 + torch.get_num_threads()


def test_equal_scores_rank_by_index(backend):
    assert binary.topk(U, torch.tensor([V, U, V, U, V]), 4, **TANIMOTO).indices.tolist() == [1, 3, 0, 2]


def test_ten_million_targets(two_threads):
    packed = np.broadcast_to(np.uint8([1, 0, 0, 0, 0, 0, 0, 0]), (10_000_000, 8)).copy()
    planted = [5, 4_999_999, 9_999_999]
    packed[planted, 1] = 7
    targets, query = binary.from_bytes(packed, bitorder="little"), binary.from_bytes(packed[5].tobytes())
    assert binary.topk(query, targets, 4, **TANIMOTO).indices.tolist() == [*planted, 0]
    assert binary.search(query, targets, 0.9, **TANIMOTO).columns.tolist() == planted


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: binary.similarity(U, [1, 0]), "u has 5 positions, but v has 2"),
        (lambda: binary.similarity(U, V, weights=[1, 2]), r"weights must be \[5\]"),
        (lambda: binary.similarity(U, V, weights=[1, 1, -1, 1, 1]), "not negative"),
        (lambda: binary.similarity(U, V, weights=[1, 1, np.nan, 1, 1]), "finite"),
        (lambda: binary.similarity(U, V, model="cosine"), "model must be one of"),
        (lambda: binary.similarity(U, V, theta=np.inf), "theta must be finite"),
        (lambda: binary.topk(U, [V, V], 3, **TANIMOTO), "k must be from 0 to the number of targets, 2"),
        (lambda: binary.search(U, [[V]], 1, **TANIMOTO), "v must be one vector or"),
        (lambda: binary.search(U, V, np.nan, **TANIMOTO), "threshold"),
        (lambda: binary.search(U, [V, V], 1, where=[0, 1], **TANIMOTO), r"where must be bool \[2\]"),
        (lambda: binary.neighbors([U, V], k=-1, **TANIMOTO), "k must not be negative"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: binary.search(U, [V], 0.7, alpha=0.9, beta=0.1), 'must name its model: model="tanimoto"'),
        (lambda: binary.topk(U, [V], 1), "must name its model"),
        (lambda: binary.neighbors([U, V], 0.5), "must name its model"),
        (lambda: binary.similarity(U, V, 0.9, 0.1, model="ratio"), "write theta=, alpha= and beta="),
        (lambda: binary.topk(U, [V], 1, 0.9, 0.1, model="ratio"), "write theta="),
        (lambda: binary.search(U, [V], 0.7, 0.9, model="ratio"), "write theta="),
        (lambda: binary.similarity(U, V, model="dice", alpha=0.9), 'write model="ratio"'),
        (lambda: binary.neighbors([U, V], **TANIMOTO), "a threshold, a k, or both"),
    ],
)
def test_an_ambiguous_call_says_what_to_write(call, message):
    with pytest.raises(TypeError, match=message):
        call()
