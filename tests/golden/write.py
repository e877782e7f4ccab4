"""How the files here were written, by release 0.1.0: `python write.py FOLDER`. They are never written again."""

import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import tversky_kernels as tk


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = tk.TverskyProjection(6, 7, 19, bias=True, model="ratio", intersection="min")

    def forward(self, x, target):
        b, features = self.head.weight, self.head.features
        return (
            self.head(x),
            self.head(x, target=target, label_smoothing=0.1, z_loss=0.1),
            tk.paired_similarity(x, b[:1], features, normalize=True),
            tk.measures(x, b, features, difference="subtractmatch").a_only,
            tk.salience(x, features),
            *tk.topk(x, tk.prepare(b, features), features, 2),
        )


def save_program(program, path):
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names files of the machine
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


def write_classifiers(path):
    torch.manual_seed(0)
    stored = {"x": torch.randn(5, 4)}
    kinds = {"ratio": {"model": "ratio"}, "scaled ratio": {"model": "ratio", "scale": 16}, "contrast": {}}
    for kind, options in kinds.items():
        layer = tk.TverskySimilarity(6, 19, **options)
        model = tk.explain.PrototypeClassifier(nn.Linear(4, 6), layer, torch.randn(3, 4))
        stored[kind] = {"model": model, "state": model.state_dict(), "logits": model(stored["x"]).detach()}
    torch.save(stored, path)


def main(folder):
    torch.manual_seed(0)
    x, b, target = torch.randint(-4, 5, (5, 6)) / 4, torch.randint(-4, 5, (7, 6)) / 4, torch.tensor([0, 6, -100, 3, 1])
    head = tk.TverskyProjection(6, 7, 19, bias=True, model="ratio", alpha=-0.5, difference="subtractmatch")
    compare, vectors = tk.TverskySimilarity(6, 19, normalize=True), torch.rand(9, 70) < 0.3
    bits, every_op, rows = tk.binary.pack(vectors), EveryOp(), torch.export.Dim("rows")
    tk.binary.topk(bits, bits, 1, model="ratio")  # a library that has been searched also holds its sketches

    torch.save({"head": head.state_dict(), "compare": compare.state_dict()}, folder / "states.pt")
    torch.save({"head": head, "compare": compare}, folder / "layers.pt")
    torch.save(compare.prepare(b), folder / "prepared.pt")
    torch.save(bits, folder / "bits.pt")
    program = torch.export.export(every_op, (x, target), dynamic_shapes=({0: rows}, {0: rows}))
    save_program(program, folder / "program.pt2")
    save_program(program.run_decompositions(), folder / "decomposed.pt2")

    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    options = {"feed_forward": True, "share_features": True, "tie_prototypes": True}
    model, tokens = tk.hf.convert(transformers.GPT2LMHeadModel(config), 12, **options).eval(), torch.randint(11, (2, 5))
    model.save_pretrained(folder / "converted")

    with torch.no_grad():
        inputs = {"x": x, "b": b, "target": target, "vectors": vectors, "tokens": tokens}
        outputs = {"head": head(x), "compare": compare(x, b), "program": every_op(x, target)}
        torch.save(inputs | outputs | {"converted": model(tokens).logits}, folder / "expected.pt")
    write_classifiers(folder / "classifiers.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
