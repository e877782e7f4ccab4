"""Train a small GPT-2 from scratch, with linear layers and with Tversky projections, on the same batches.

    python examples/language_model.py [TEXT_FILE]
    torchrun --nproc-per-node 2 examples/language_model.py [TEXT_FILE]

The default text is Python's own help topics. A run this small shows that the layers train, not how they rank at scale.
"""

import argparse
import math
import os
import re
import statistics
import time
from collections import Counter
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile
from transformers import GPT2Config, GPT2LMHeadModel

import tversky_kernels as tk

# The keywords of `tk.hf.convert`. All three models tie the head to the embedding.
VARIANTS = {
    "linear": None,
    "Tversky head": {"tie_prototypes": True},
    "Tversky head and blocks": {"tie_prototypes": True, "feed_forward": True, "share_features": True},
}
SIZES = {"steps": 400, "batch": 16, "context": 64, "width": 128, "layers": 2, "features": 256, "vocabulary": 10_000}
QUICK = {"steps": 20, "batch": 8, "context": 16, "width": 32, "layers": 1, "features": 32, "vocabulary": 200}
HEADS = 4

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    for name, size in SIZES.items():
        parser.add_argument(f"--{name}", type=int, help=f"default {size}")
    parser.set_defaults(**QUICK if parser.parse_args().quick else SIZES)
    args = parser.parse_args()
    if min(getattr(args, name) for name in SIZES) < 1 or args.context < 2:
        parser.error("sizes must be at least 1, and --context at least 2")
    if args.batch % int(os.environ.get("WORLD_SIZE", 1)):
        parser.error("--batch is split between the processes, so it must be a multiple of their number")
    return args


def read_tokens(args):
    """The first nine tenths of the text as ids, the last tenth, and the number of ids. 0 is any rare word."""
    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    # Some help topics repeat others, and a repeat must not land on both sides of the split.
    paragraphs = dict.fromkeys(text.split("\n\n"))
    words = re.findall(r"\w+|[^\w\s]+", "\n".join(paragraphs))
    split = len(words) * 9 // 10
    if len(words) - split < args.context:
        raise SystemExit(f"the text has {len(words)} tokens, and needs at least {10 * args.context}")
    common = [word for word, count in Counter(words[:split]).most_common(args.vocabulary - 1) if count > 1]
    ids = {word: index for index, word in enumerate(common, start=1)}
    tokens = torch.tensor([ids.get(word, 0) for word in words])
    return tokens[:split], tokens[split:], len(ids) + 1


def build(args, vocabulary, conversion):
    torch.manual_seed(args.seed)
    sizes = {"n_positions": args.context, "n_embd": args.width, "n_layer": args.layers, "n_head": HEADS}
    config = GPT2Config(vocab_size=vocabulary, bos_token_id=None, eos_token_id=None, use_cache=False, **sizes)
    model = GPT2LMHeadModel(config)
    return model if conversion is None else tk.hf.convert(model, args.features, **conversion)


def batches(args, tokens, device):
    """This process's share of each batch. The batches are the same for every model and any number of processes."""
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    windows, generator = tokens.unfold(0, args.context, 1), torch.Generator().manual_seed(args.seed)
    for starts in torch.randint(len(windows), (args.steps, args.batch), generator=generator):
        yield windows[starts[rank::world]].to(device)


def train(args, model, tokens):
    """The median seconds that a step took."""
    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    warm_up = args.steps / 10
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min((t + 1) / warm_up, 1 - t / args.steps))
    seconds = []
    for batch in batches(args, tokens, model.device):
        start = time.perf_counter()
        parallel(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if batch.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def peak_bytes(model, batch):
    """The most tensor memory that a forward and backward pass holds at once, beyond the weights."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model(batch, labels=batch).loss.backward()
        model.zero_grad()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@torch.no_grad()
def perplexity(args, model, tokens):
    model.eval()
    windows = tokens.unfold(0, args.context, args.context - 1).to(model.device)
    total = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in windows.split(args.batch))
    return math.exp(total / len(windows))


def main():
    args = parse_arguments()
    training, held_out, vocabulary = read_tokens(args)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group(dist.get_default_backend_for_device(device))

    lines = [
        f"{len(training):,} training tokens, {len(held_out):,} held out, {vocabulary:,} words, on {device.type}",
        f"{'model':<24}{'perplexity':>12}{'parameters':>12}{'ms a step':>12}{'peak MiB':>12}",
    ]
    for name, conversion in VARIANTS.items():
        model = build(args, vocabulary, conversion).to(device)
        peak = peak_bytes(model, next(batches(args, training, device))) / 2**20
        step = 1000 * train(args, model, training)
        score = perplexity(args, model, held_out)
        lines.append(f"{name:<24}{score:>12.1f}{model.num_parameters():>12,}{step:>12.1f}{peak:>12.1f}")

    if not dist.is_initialized() or dist.get_rank() == 0:
        print("\n".join(lines))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
