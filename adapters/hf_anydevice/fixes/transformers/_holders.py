"""What held the device's memory when a run failed, read from the frames of its traceback."""

from __future__ import annotations

import dataclasses
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from ...backends import Backend

_BYTES_PER_4BIT_WEIGHT = 0.52
# The loss holds float32 logits, their log-softmax and a gradient.
_LOSS_BYTES_PER_LOGIT = 12


@dataclasses.dataclass
class _Run:
    model: Any
    optimizers: list[Any]
    caches: list[Any]
    tensors: list[Tensor]
    tokens: int
    trainer: Any


def account(error: BaseException, backend: Backend) -> str | None:
    if (run := _find(error)) is None:
        return None

    def size(tensors: Iterable[Any]) -> int:
        """Views count once. A packed weight would expand if asked for its storage."""
        here = [one for one in tensors if isinstance(one, Tensor) and backend.owns(one.device)]
        sizes: dict[int, int] = {}
        for one in here:
            key = id(one if hasattr(one, "held_bytes") or one._base is None else one._base)
            sizes[key] = max(sizes.get(key, 0), getattr(one, "held_bytes", one.nbytes))
        return sum(sizes.values())

    weights, width = list(run.model.parameters()), _setting(run.model, "vocab_size")
    held = {
        "weights": size([*weights, *run.model.buffers()]),
        "gradients": size(weight.grad for weight in weights),
        "optimizer": size(tree_leaves([list(optimizer.state.values()) for optimizer in run.optimizers])),
        "logits": size(one for one in run.tensors if one.ndim > 1 and one.shape[-1] == width),
        "cache": size(_cached(run.caches)),
    }
    if (allocated := backend.allocated_memory()) is not None:
        held["activations and the rest"] = max(0, allocated - sum(held.values()))
    holders = (
        ", ".join(f"{name} {_text(count)}" for name, count in _largest_first(held))
        or "nothing of the model's"
    )
    savings = [
        f"\n  {_text(count):>10}  {switch}" for switch, count in _largest_first(_savings(run, held, backend))
    ]
    advice = f"Estimated savings, the largest first:{''.join(savings[:3])}\n" if savings else ""
    return f"on {backend.name} now: {holders}.\n{advice}A smaller batch or shorter texts also need less."


def _find(error: BaseException) -> _Run | None:
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    values = list({id(value): value for names in frames for value in names.values()}.values())

    def of_type(kind: Any) -> list[Any]:
        return [value for value in values if issubclass(type(value), kind)]

    trainer = next(iter(of_type(getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))), None)
    running = [names["self"] for names in frames if isinstance(names.get("self"), PreTrainedModel)]
    models = [*([trainer.model] if trainer else []), *running, *of_type(PreTrainedModel)]
    if not models:
        return None
    optimizers = [getattr(trainer, "optimizer", None), *of_type(torch.optim.Optimizer)]
    batches = [names.get("input_ids") for names in frames] + [one.get("input_ids") for one in of_type(dict)]
    return _Run(
        models[0],
        [getattr(one, "optimizer", one) for one in optimizers if one is not None],
        of_type(Cache),
        [one for one in values if type(one) is Tensor],
        max((one.numel() for one in batches if isinstance(one, Tensor)), default=0),
        trainer,
    )


def _cached(caches: list[Any]) -> list[Any]:
    parts = [part for cache in caches for part in (cache, *vars(cache).values()) if isinstance(part, Cache)]
    holders = [holder for part in parts for holder in (part, *getattr(part, "layers", ()))]
    return tree_leaves([list(vars(holder).values()) for holder in holders])


def _savings(run: _Run, held: dict[str, int], backend: Backend) -> dict[str, float]:
    """Of the switches that are off. What a step has yet to allocate counts too."""
    model, savings = run.model, {}
    is_training = model.training and (run.trainer is not None or bool(run.optimizers))
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) * is_training
    has_small_state = any(type(one).__module__.startswith("bitsandbytes") for one in run.optimizers)
    state = held["optimizer"] or (0 if has_small_state else 2 * trained)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    layers = [part for part in model.modules() if type(part) is torch.nn.Linear and part is not head]
    plain = [layer.weight for layer in layers if not hasattr(layer.weight, "held_bytes")]
    if not getattr(model, "is_quantized", False):
        switch = "quantization_config=BitsAndBytesConfig(load_in_4bit=True)"
        savings[switch] = sum(weight.nbytes - weight.numel() * _BYTES_PER_4BIT_WEIGHT for weight in plain)
        if is_training and not hasattr(model, "peft_config"):
            savings[f"{switch}, with LoRA"] = savings.pop(switch) + trained + state
    if not is_training:
        if not backend.shares_host_memory:
            savings['cache_implementation="offloaded"'] = held["cache"]
        return savings
    depth = _setting(model, "num_hidden_layers") or 1
    if not has_small_state:
        savings['optim="adamw_8bit"'] = 0.75 * state
    if head is not None and not getattr(getattr(run.trainer, "args", None), "use_liger_kernel", False):
        savings["use_liger_kernel=True"] = run.tokens * _setting(model, "vocab_size") * _LOSS_BYTES_PER_LOGIT
    if not getattr(model, "is_gradient_checkpointing", False):
        savings["gradient_checkpointing=True"] = held.get("activations and the rest", 0) * (1 - 1 / depth)
    elif getattr(getattr(run.trainer, "args", None), "activation_offloading", None) is False:
        inputs = run.tokens * _setting(model, "hidden_size") * depth * model.dtype.itemsize
        savings["activation_offloading=True"] = 0 if backend.shares_host_memory else inputs
    return savings


def _setting(model: Any, name: str) -> int:
    return getattr(model.config.get_text_config(), name, 0) if hasattr(model, "config") else 0


def _largest_first(sizes: dict[str, Any]) -> list[tuple[str, float]]:
    return sorted(((name, count) for name, count in sizes.items() if count > 0), key=lambda pair: -pair[1])


def _text(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
