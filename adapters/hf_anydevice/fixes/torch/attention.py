"""Calls of torch's attention that go to our kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...patching import Condition, Patcher, fix

if TYPE_CHECKING:
    from ...backends import Backend


def take_sdpa(name: str, backend: Backend, patch: Patcher) -> None:
    import torch

    from ...attention.routing import reasons, route

    patch.set_item(reasons, name, backend.device_type)
    patch.around(torch.nn.functional, "scaled_dot_product_attention")(route.sdpa)


@fix(
    "sdpa-forward-kernel",
    "torch",
    symptom="Attention raises on dropout when no gradient is needed, as in frozen layers or under reentrant "
    "checkpointing, and on some releases turns left-padded batches to NaN, or lets half-precision queries "
    "see later tokens.",
    upstream="https://github.com/pytorch/pytorch/issues/156707",
    when=[
        Condition(
            lambda backend: not backend.drops_attention_without_grad,
            "this device has no kernel of its own for inputs that need no gradient",
        )
    ],
)
def forward_kernel(torch: Any, backend: Backend, patch: Patcher) -> None:
    take_sdpa("sdpa-forward-kernel", backend, patch)


@fix(
    "sdpa-memory",
    "torch",
    "transformers.modeling_utils",
    "diffusers.models.modeling_utils",
    symptom="Attention that the device cannot fuse keeps every score matrix, and runs out of memory.",
    upstream="https://github.com/pytorch/pytorch/blob/main/aten/src/ATen/native/transformers/attention.cpp",
)
def memory(module: Any, backend: Backend, patch: Patcher) -> None:
    if module.__name__ == "torch":
        take_sdpa("sdpa-memory", backend, patch)
    else:
        from ...attention.routing.running import record_models

        is_diffusers = module.__name__.startswith("diffusers")
        record_models(module.ModelMixin if is_diffusers else module.PreTrainedModel, patch)
