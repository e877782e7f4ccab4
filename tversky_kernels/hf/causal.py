"""What a converted language model adds: the fused loss, generation from one projection, and a new vocabulary size."""

from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple

from tversky_kernels.hf.model import ConvertedModel
from tversky_kernels.layers import TverskyProjection
from tversky_kernels.ops.inputs import is_autocast


class ConvertedCausalLM(ConvertedModel):
    lm_head: TverskyProjection

    def _install(self, layers: dict[str, nn.Module]) -> None:
        super()._install(layers)
        # GPT-2 leaves this unset, and `Trainer` then counts each row's first label, which nothing predicts.
        self.loss_type = "ForCausalLM"

    def forward(self, *, skip_logits: bool | None = None, **inputs: Any) -> Any:
        """With labels the loss is fused and there are no logits, except in evaluation, where metrics read them."""
        if skip_logits is None:
            has_own_loss = hasattr(self, "_loss_function")
            skip_logits = (self.training or torch.is_grad_enabled()) and not has_own_loss
        if skip_logits and inputs.get("labels") is not None:
            return self._forward_fused(**inputs)
        return super().forward(**inputs)

    @can_return_tuple
    def _forward_fused(
        self,
        labels: Tensor,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        logits_to_keep: int | Tensor = 0,
        **inputs: Any,
    ) -> CausalLMOutputWithCrossAttentions:
        outputs = dict(self.base_model(**inputs, return_dict=True))
        hidden = slice_logits_to_keep(outputs.pop("last_hidden_state"), logits_to_keep)
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        rows, target = hidden.flatten(0, -2), shift_labels.flatten().to(hidden.device)
        reduction = "mean" if num_items_in_batch is None else "sum"
        with _wide_loss(hidden):
            loss = self.lm_head(rows, target=target, ignore_index=ignore_index, reduction=reduction)
        if num_items_in_batch is not None:
            loss = loss / torch.as_tensor(num_items_in_batch, device=loss.device)
        return CausalLMOutputWithCrossAttentions(loss=loss, **outputs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. Each layer's prototypes are projected once for the call."""
        with ExitStack() as stack:
            for layer in self._projections().values():
                # Weights that are offloaded, or sharded by FSDP, exist only during the layer's own forward.
                if type(layer.weight) is nn.Parameter and not layer.weight.is_meta:
                    stack.enter_context(layer.prepared())
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def _resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        # transformers resizes only an nn.Linear, so one carries the prototypes and the bias through.
        head = self.lm_head
        carrier = nn.Linear(head.in_features, head.out_features, device="meta")
        carrier.weight, carrier.bias = head.weight, head.bias  # type: ignore[assignment]
        self.set_output_embeddings(carrier)
        try:
            embedding = super()._resize_token_embeddings(*args, **kwargs)
            resized = self.get_output_embeddings()
            head.weight, head.bias, head.out_features = resized.weight, resized.bias, resized.out_features
        finally:
            self.set_output_embeddings(head)
        return embedding


def _wide_loss(hidden: Tensor) -> Any:
    """transformers gives a float32 loss in a 16-bit model. Autocast to the model's own dtype changes only that."""
    if hidden.dtype.itemsize == 2 and not is_autocast(hidden.device):
        return torch.autocast(hidden.device.type, hidden.dtype)
    return nullcontext()
