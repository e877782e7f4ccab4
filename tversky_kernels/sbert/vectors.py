"""The last module of a converted model. Saved models name this file and its class."""

from pathlib import Path
from typing import Any, Self

import torch
from sentence_transformers.base.modules import Module

from tversky_kernels import storage
from tversky_kernels.layers import TverskySimilarity

LAYER_FILE = "layer.safetensors"
HUB_OPTIONS = "subfolder", "token", "cache_folder", "revision", "local_files_only"


class TverskyVectors(Module):
    """Turns a sentence embedding into the layer's query vector or its target vector, as the task says."""

    forward_kwargs = {"task"}  # noqa: RUF012

    def __init__(self, layer: TverskySimilarity) -> None:
        super().__init__()
        self.layer = layer
        # This raises for settings that have no vectors.
        with torch.no_grad():
            self.width = layer.target_vectors(layer.features[:1]).shape[-1]

    def forward(self, features: dict[str, Any], task: str | None = None, **kwargs: Any) -> dict[str, Any]:
        # `encode` passes the task as a keyword, and the trainer among the features.
        task = task or features.get("task")
        if task not in ("query", "document"):
            raise ValueError(
                f"a Tversky model gives queries and documents different vectors, and this input has task={task!r}. "
                "Call encode_query or encode_document. In training, map each column to 'query' or 'document' in "
                "the arguments' router_mapping"
            )
        vectors = self.layer.query_vectors if task == "query" else self.layer.target_vectors
        features["sentence_embedding"] = vectors(features["sentence_embedding"])
        return features

    def get_embedding_dimension(self) -> int:
        return self.width

    def on_model_ready(self, model: Any) -> None:
        if model.truncate_dim is not None:
            raise ValueError(
                f"truncate_dim={model.truncate_dim} would cut terms off the Tversky score: leave it None. "
                "For narrower vectors, use fewer features"
            )
        model.similarity_fn_name = "dot"
        model.model_card_data.ir_model = True

    def save(self, output_path: str, *args: Any, **kwargs: Any) -> None:
        storage.save(self.layer, Path(output_path) / LAYER_FILE)

    @classmethod
    def load(cls, model_name_or_path: str, *args: Any, **kwargs: Any) -> Self:
        hub = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        path = cls.load_file_path(model_name_or_path, LAYER_FILE, **hub)
        if path is None:
            raise FileNotFoundError(f"{model_name_or_path} is incomplete: its Tversky module has no {LAYER_FILE}")
        return cls(storage.load(path))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.layer})"
