"""DDP, FSDP2 and class-sharded prototypes in two real processes on gloo, against one process.

Starting the processes costs more than all the checks, so they start once and each test sends them a function.
"""

import copy
import itertools
import multiprocessing
import socket
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import reference
import tversky_kernels as tk

WORLD, WIDTH, FEATURES = 2, 6, 9


def serve(rank, store, pipe):
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=120))
    mesh = init_device_mesh("cpu", (WORLD,))
    for check, args in iter(pipe.recv, None):
        torch.manual_seed(0)
        try:
            check(mesh, *args)
        except BaseException:
            # Leaving closes the group, which frees a rank that waits in a collective.
            pipe.send(traceback.format_exc())
            break
        pipe.send(None)
    dist.destroy_process_group()


class Ranks:
    def __init__(self, folders):
        self.folders, self.processes, self.pipes = folders, [], []

    def start(self):
        context, store = multiprocessing.get_context("spawn"), (self.folders.mktemp("gloo") / "store").as_uri()
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=serve, args=(rank, store, theirs), daemon=True))
            self.processes[-1].start()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def __call__(self, check, *args):
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send((check, args))
        failures = [pipe.recv() if pipe.poll(300) else "no answer" for pipe in self.pipes]
        if any(failures):
            self.stop()
            pytest.fail("\n".join(f"rank {rank}: {failure}" for rank, failure in enumerate(failures)), pytrace=False)


@pytest.fixture(scope="module")
def on_both_ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback interface
        yield ranks
    ranks.stop()


class Network(nn.Module):
    def __init__(self, classes=7):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.hidden = tk.TverskyProjection(WIDTH, WIDTH, FEATURES)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = tk.TverskyProjection(WIDTH, classes, FEATURES, bias=True)
        self.head.features = self.hidden.features

    def forward(self, x, target):
        return self.head(self.norm(self.hidden(self.stem(x))), target=target)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_trains_alike(mesh, alone, parallel, loss_of, x, split=True):
    """Two steps, so that weights left stale or untied by the first would show."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (alone, parallel)]
    rows = torch.arange(len(x)).chunk(WORLD)[mesh.get_rank()] if split else slice(None)
    for _ in range(2):
        expected, loss = loss_of(alone, slice(None)), loss_of(parallel, rows)
        expected.backward()
        loss.backward()
        dist.all_reduce(mean := loss.detach() / WORLD)
        torch.testing.assert_close(mean, expected)
        torch.testing.assert_close([whole(p.grad) for p in parallel.parameters()], [p.grad for p in alone.parameters()])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def ddp(model, mesh):
    return DistributedDataParallel(model)


def fsdp_whole(model, mesh):
    return fully_shard(model, mesh=mesh)


def fsdp_grouped(model, mesh):
    fully_shard([model.hidden, model.head], mesh=mesh)
    fully_shard(model.stem, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def by_class(model, mesh):
    model.head.weight = nn.Parameter(distribute_tensor(model.head.weight, mesh, [Shard(0)]))
    model.head.bias = nn.Parameter(distribute_tensor(model.head.bias, mesh, [Shard(0)]))
    return model


def check_network(mesh, spread):
    alone, x, target = Network(), torch.randn(8, WIDTH), torch.randint(7, (8,))
    parallel = spread(copy.deepcopy(alone), mesh)
    assert_trains_alike(mesh, alone, parallel, lambda m, rows: m(x[rows], target[rows]), x, spread is not by_class)


@pytest.mark.parametrize("spread", [ddp, fsdp_whole, fsdp_grouped, by_class])
def test_a_network_with_a_shared_bank_trains_as_in_one_process(on_both_ranks, spread):
    on_both_ranks(check_network, spread)


def fsdp_by_block(model, mesh):
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp_around_the_bank(model, mesh):
    for block in model.transformer.h:
        fully_shard(block.attn, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_language_model(mesh, spread):
    from transformers import GPT2Config, GPT2LMHeadModel

    alone = GPT2LMHeadModel(GPT2Config(vocab_size=21, n_embd=8, n_layer=2, n_head=2)).eval()
    tk.hf.convert(alone, FEATURES, feed_forward=True, tie_prototypes=True, share_features=spread is not fsdp_by_block)
    parallel, x = spread(copy.deepcopy(alone), mesh), torch.randint(21, (4, 5))
    assert_trains_alike(mesh, alone, parallel, lambda model, rows: model(x[rows], labels=x[rows]).loss, x)


@pytest.mark.parametrize("spread", [ddp, fsdp_by_block, fsdp_around_the_bank])
def test_a_converted_language_model_trains_as_in_one_process(on_both_ranks, spread):
    pytest.importorskip("transformers")
    on_both_ranks(check_language_model, spread)


def draw(classes):
    shapes = {"a": (2, 5, WIDTH), "b": (classes, WIDTH), "features": (FEATURES, WIDTH), "bias": (classes,)}
    scalars = {"theta": torch.tensor([1.25]), "alpha": torch.tensor([0.75]), "beta": torch.tensor([0.5])}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | scalars


def assert_matches_reference(mesh, function, tensors, placements, **options):
    """Values and gradients, under an upstream gradient that differs for each element."""
    plain = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    placed = {
        name: (distribute_tensor(x, mesh, [placements[name]]) if name in placements else x.clone()).requires_grad_()
        for name, x in tensors.items()
    }
    got = whole(getattr(tk, function)(**placed, **options))
    options = {name: whole(value) for name, value in options.items()}
    objects = [plain[name] for name in ("a", "b", "features")] + (
        [options.pop("target")] if "target" in options else []
    )
    arguments = *objects, plain["theta"], plain["alpha"], plain["beta"]
    if function == "similarity":
        expected = reference.similarity(*arguments, **options) + plain["bias"]
    else:
        expected = reference.cross_entropy(*arguments, bias=plain["bias"], **options)
    upstream = torch.randn_like(expected)
    got.backward(upstream)
    expected.backward(upstream)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close({k: whole(x.grad) for k, x in placed.items()}, {k: x.grad for k, x in plain.items()})
    assert all(placed[name].grad.placements == (placement,) for name, placement in placements.items())


PLACEMENTS = [
    {"b": Shard(0), "bias": Shard(0)},
    {"b": Shard(0)},
    dict.fromkeys(("a", "features", "theta", "alpha", "beta", "bias"), Replicate()) | {"b": Shard(0)},
]
MODELS = [{}, {"model": "ratio", "intersection": "min", "smoothing": 0.5, "normalize": True}]


def check_scores(mesh, classes):
    for placements, options in itertools.product(PLACEMENTS, MODELS):
        assert_matches_reference(mesh, "similarity", draw(classes), placements, **options)


def check_loss(mesh, classes):
    for placements, options, reduction in itertools.product(PLACEMENTS, MODELS, ("mean", "sum", "none")):
        target, weights = torch.randint(classes, (2, 5)), torch.rand(classes)
        target[0, :2] = 99
        if "a" in placements:
            target = distribute_tensor(target, mesh, [Replicate()])
            weights = distribute_tensor(weights, mesh, [Shard(0)])
        options = options | {"target": target, "ignore_index": 99, "reduction": reduction}
        for extras in {}, {"class_weight": weights, "label_smoothing": 0.2, "z_loss": 0.1, "scale": 0.5}:
            assert_matches_reference(mesh, "cross_entropy", draw(classes), placements, **options, **extras)


@pytest.mark.parametrize("classes", [8, 7, 1], ids=["even", "uneven", "empty"])
@pytest.mark.parametrize("check", [check_scores, check_loss])
def test_sharded_classes_give_the_references_values_and_gradients(on_both_ranks, check, classes):
    on_both_ranks(check, classes)


def check_masked_shard(mesh):
    tensors = draw(8)
    tensors["bias"][3:] = -torch.inf
    assert_matches_reference(mesh, "cross_entropy", tensors, PLACEMENTS[0], target=torch.randint(3, (2, 5)))


def test_a_shard_of_masked_classes_adds_nothing(on_both_ranks):
    on_both_ranks(check_masked_shard)


def check_layer(mesh):
    alone = tk.TverskyProjection(WIDTH, 7, FEATURES, dtype=torch.float32)
    layer = copy.deepcopy(alone)
    layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(0)]))
    distribute_module(layer, mesh)
    x, target = torch.randn(4, WIDTH, dtype=torch.float32), torch.randint(7, (4,))
    assert layer(x).placements == (Shard(1),)
    torch.testing.assert_close(torch.compile(layer, backend="eager")(x, target=target), alone(x, target=target))
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x).full_tensor(), alone(x))
        torch.testing.assert_close(layer(x, target=target), alone(x, target=target))


def test_a_distributed_module_runs_compiled_and_under_autocast(on_both_ranks):
    on_both_ranks(check_layer)


def check_errors(mesh):
    a, b, features = torch.randn(4, WIDTH), torch.randn(4, WIDTH), torch.randn(FEATURES, WIDTH)
    by_row, by_column = (distribute_tensor(b, mesh, [Shard(axis)]) for axis in (0, 1))
    for name, call in [
        ("b", lambda: tk.topk(a, by_row, features, 2)),
        ("b", lambda: tk.measures(a, by_row, features)),
        ("b", lambda: tk.paired_similarity(a, by_row, features)),
        ("b", lambda: tk.prepare(by_row, features)),
        ("x", lambda: tk.salience(by_row, features)),
        ("a", lambda: tk.similarity(by_row, b, features)),
        ("features", lambda: tk.similarity(a, b, by_row)),
    ]:
        with pytest.raises(TypeError, match=f"^{name} is a DTensor"):
            call()
    with pytest.raises(ValueError, match=r"placed as \[Shard\(0\)\]"):
        tk.similarity(a, by_column, features)
    with pytest.raises(ValueError, match="features must be a plain tensor or replicated"):
        tk.similarity(a, by_row, by_row)
    with pytest.raises(ValueError, match=r"bias must be \[4\]"):
        tk.similarity(a, by_row, features, bias=torch.ones(5))
    with pytest.raises(IndexError, match="out of bounds for 4 classes"):
        tk.cross_entropy(a, by_row, features, torch.tensor([0, 1, 2, 4]))


def test_other_uses_of_dtensors_are_refused_by_name(on_both_ranks):
    on_both_ranks(check_errors)
