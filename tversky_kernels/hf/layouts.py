"""The `transformers` classes that can be converted, and where each keeps the modules to replace.

A language model belongs here only if its logits are exactly `head(base_model(...))`: the fused loss would skip
anything else, such as Gemma's soft cap.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    head: str
    blocks: str | None = None  # the list of blocks, each with an `mlp`, if those can be replaced
    embedding: str | None = None  # only in a causal language model


LAYOUTS = {
    "GPT2LMHeadModel": Layout("lm_head", "transformer.h", "transformer.wte"),
    "GPT2ForSequenceClassification": Layout("score", "transformer.h"),
    "GPT2ForTokenClassification": Layout("classifier", "transformer.h"),
    "BertForSequenceClassification": Layout("classifier"),
    "BertForTokenClassification": Layout("classifier"),
    "DistilBertForSequenceClassification": Layout("classifier"),
    "DistilBertForTokenClassification": Layout("classifier"),
    "RobertaForSequenceClassification": Layout("classifier.out_proj"),
    "RobertaForTokenClassification": Layout("classifier"),
    "ViTForImageClassification": Layout("classifier"),
} | {
    family + task: layout
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
    for task, layout in {
        "ForCausalLM": Layout("lm_head", "model.layers", "model.embed_tokens"),
        "ForSequenceClassification": Layout("score", "model.layers"),
        "ForTokenClassification": Layout("score", "model.layers"),
    }.items()
}


def layout_of(class_name: str) -> Layout:
    if class_name not in LAYOUTS:
        raise TypeError(f"{class_name} is not supported. These are: {', '.join(LAYOUTS)}")
    return LAYOUTS[class_name]
