"""What a converted language model adds: generation from one projection, and the fused loss."""

import dis
import inspect
from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple

from tversky_kernels.core.torch_private import output_hooks
from tversky_kernels.hf.model import ConvertedModel
from tversky_kernels.layers import TverskyProjection

# Models whose logits are exactly lm_head(backbone(...)), with the attribute that holds the backbone.
PLAIN_MODELS = {"LlamaForCausalLM": "model", "GPT2LMHeadModel": "transformer"}
PASSED_ON = ("cache", "hidden_states", "attentions", "cross_attentions")


def plain_backbone(model_class: Any) -> str | None:
    """The backbone's attribute, if the class's `forward` is a plain model's, instruction for instruction.

    Most families copy Llama's. One that adds anything, such as a soft cap or a router's loss, differs from it.
    """
    owner = next(parent for parent in model_class.__mro__ if "forward" in vars(parent))
    if not all(part.__module__.startswith("transformers.") for part in (owner, owner.forward)):
        return None
    for name, backbone in PLAIN_MODELS.items():
        if _instructions(owner) == _instructions(getattr(transformers, name)):
            return backbone
    return None


@cache
def _instructions(model_class: Any) -> list[Any]:
    code = inspect.unwrap(model_class.forward).__code__
    keywords = [constant for constant in code.co_consts if isinstance(constant, tuple)]
    return [*keywords, *((step.opname, step.argval) for step in dis.get_instructions(code))]


class ConvertedGenerator(ConvertedModel):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers. Each layer's prototypes are projected once for the call."""
        with ExitStack() as stack:
            for layer in self.modules():
                # Weights that are offloaded, or sharded by FSDP, exist only during the layer's own forward.
                if isinstance(layer, TverskyProjection) and all(map(_is_present, layer.parameters())):
                    stack.enter_context(layer.prepared())
            return super().generate(*args, **kwargs)  # type: ignore[misc]


def _is_present(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and not parameter.is_meta


class FusedCausalLM(ConvertedGenerator):
    backbone_name: str
    lm_head: TverskyProjection

    def _install(self, layers: dict[str, nn.Module]) -> None:
        super()._install(layers)
        # GPT-2 leaves this unset, and `Trainer` then counts each row's first label, which nothing predicts.
        self.loss_type = self.loss_type or "ForCausalLM"

    def _fuses(self, labels: Tensor | None, skip_logits: bool | None) -> bool:
        """With labels the loss is fused and there are no logits, except in evaluation, where metrics read them."""
        if skip_logits is None:
            skip_logits = self.training or torch.is_grad_enabled()
        if not skip_logits or labels is None or self.config.tversky["head_path"] != "lm_head":
            return False
        # A hook may read or change the logits. FSDP's only moves parameters.
        hooks = output_hooks(self.lm_head) - hasattr(self.lm_head, "unshard")
        return self.loss_function is ForCausalLMLoss and hooks <= 0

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
        outputs = getattr(self, self.backbone_name)(**inputs, return_dict=True)
        hidden = slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep)
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        rows, target = hidden.flatten(0, -2), shift_labels.flatten().to(hidden.device)
        reduction = "mean" if num_items_in_batch is None else "sum"
        with _wide_loss(hidden):
            loss = self.lm_head(rows, target=target, ignore_index=ignore_index, reduction=reduction)
        if num_items_in_batch is not None:
            loss = loss / torch.as_tensor(num_items_in_batch, device=loss.device)
        return CausalLMOutputWithCrossAttentions(loss=loss, **{name: outputs.get(name) for name in PASSED_ON})


def _wide_loss(hidden: Tensor) -> Any:
    """transformers gives a float32 loss in a 16-bit model. Autocast to the model's own dtype changes only that."""
    if hidden.dtype.itemsize == 2 and not hidden.is_meta and not torch.is_autocast_enabled(hidden.device.type):
        return torch.autocast(hidden.device.type, hidden.dtype)
    return nullcontext()
