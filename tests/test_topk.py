"""Top-k for the continuous model, and prepared targets."""

import pytest
import torch

import reference
import tversky_kernels as tk
from reference.continuous import best
from tests.judge import DTYPES, KINDS, differentiate, label, problem, quarters
from tversky_kernels.backends.ranking import Ranking


@pytest.mark.parametrize("options", KINDS, ids=label)
def test_across_blocks(small_blocks, options):
    a, b, features = problem(18, 4, 6, 12)[:3]
    b = b.repeat(3, 1)  # each score three times, in different blocks
    values, indices = tk.topk(a, b, features, 5, 1, 0.25, 0.5, **options)
    scores = reference.similarity(a, b, features, 1, 0.25, 0.5, **options)
    torch.testing.assert_close(values, best(scores, 5)[0])
    torch.testing.assert_close(values, scores.gather(1, indices))
    if options.get("intersection") not in ("gmean", "softmin"):  # the others are exact here, so they tie exactly
        assert torch.equal(indices, best(scores, 5)[1])


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("k", [0, 1, 40])
def test_ranks_the_scores_that_similarity_gives(small_blocks, dtype, k):
    inputs = problem(3, 4, 6, 40, dtype)[:3]
    torch.testing.assert_close(tuple(tk.topk(*inputs, k)), best(tk.similarity(*inputs), k), rtol=0, atol=0)


@pytest.mark.parametrize("k", [1, 3, 50, 2000])
def test_rankings_with_ties_infinities_and_nans(two_threads, backend, k):
    scores = torch.tensor([0, -0.0, 1, 2, torch.inf, -torch.inf, torch.nan])[torch.randint(7, (6, 3000))]
    scores[0], scores[1], scores[2, 2:], scores[3] = -torch.inf, torch.arange(3000), 1, torch.randn(3000)
    ranking: Ranking = tk.backends.get(backend, scores.device).ranking(k)
    step = 700 if backend == "triton" else 70  # several tiles, and few launches
    for start in range(0, 3000, step):
        ranking.offer(scores[:, start : start + step].contiguous(), start)
    torch.testing.assert_close(ranking.result(), best(scores, k), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("model", reference.MODELS)
def test_more_tiles_of_targets_than_k(backend, queries, model):
    a, b = quarters(queries, 20, dtype=torch.bfloat16), quarters(130, 20, dtype=torch.bfloat16).repeat(3, 1)
    expected = best(tk.similarity(a, b, None, model=model), 2)
    torch.testing.assert_close(tuple(tk.topk(a, b, None, 2, model=model)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("leading", "batch"), [((), ()), ((2, 3), ()), ((0,), ()), ((2, 3), (2,))])
def test_leading_and_batch_axes(leading, batch):
    inputs = quarters(*leading, 6), quarters(*batch, 7, 6), quarters(19, 6)
    torch.testing.assert_close(tuple(tk.topk(*inputs, 2)), reference.topk(*inputs, 2))


@pytest.mark.parametrize("allowed", [0, 2, 25])
def test_where_picks_the_targets_to_consider(small_blocks, allowed):
    (a, b, features), where = problem(18, 4, 6, 40)[:3], torch.randperm(40) < allowed
    values, indices = best(reference.similarity(a, b, features).masked_fill(~where, -torch.inf), 3)
    found = tk.topk(a, tk.prepare(b, features), features, 3, where=where.tolist())
    torch.testing.assert_close(tuple(found), (values, indices.masked_fill(values == -torch.inf, -1)))


@pytest.mark.parametrize("where", [[0, 1, 2, 3, 4, 5, 6], [True] * 6], ids=["indices", "short"])
def test_where_must_be_a_mask_of_every_target(where):
    with pytest.raises(ValueError, match=r"where must be bool \[7\]"):
        tk.topk(*problem()[:3], 2, where=where)


def test_k_above_the_number_of_targets():
    with pytest.raises(ValueError, match="number of targets, 7; got 8"):
        tk.topk(*problem()[:3], 8)


@pytest.mark.parametrize("normalize", [False, True])
def test_prepared_targets_stand_in_for_b(backend, normalize):
    a, b, features = (torch.randn_like(x) for x in problem(n=7)[:3])
    prepared, target = tk.prepare(b, features, normalize=normalize), torch.arange(7)
    for call in (
        lambda a, b: tk.similarity(a, b, features, normalize=normalize),
        lambda a, b: tk.paired_similarity(a, b, features, normalize=normalize),
        lambda a, b: tuple(tk.measures(a, b, features, normalize=normalize)),
        lambda a, b: tk.cross_entropy(a, b, features, target, normalize=normalize),
    ):
        got, expected = (differentiate(lambda a, b=given, call=call: call(a, b), [a]) for given in (prepared, b))
        torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(tk.topk(a, given, features, 3, normalize=normalize) for given in (prepared, b)))


@pytest.mark.parametrize("bank", [False, True])
def test_prepared_targets_are_a_snapshot(bank):
    a, b, features = problem()[:3]
    features = features if bank else None
    prepared, before = tk.prepare(b, features), tk.similarity(a, b, features)
    for tensor in [b, features][: 1 + bank]:
        tensor.neg_()
    torch.testing.assert_close(tk.similarity(a, prepared, features), before)


def test_prepared_targets_must_match_the_call():
    a, b, features = problem()[:3]
    with pytest.raises(ValueError, match="prepared with normalize=False"):
        tk.similarity(a, tk.prepare(b, features), features, normalize=True)
    with pytest.raises(ValueError, match=r"prepared with features of shape \[19, 6\]"):
        tk.similarity(a, tk.prepare(b, features), features[:5])
