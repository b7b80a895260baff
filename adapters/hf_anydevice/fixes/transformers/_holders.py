"""What holds the device's memory when a call fails, and which switches would save the most."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import Backend
from ...ops.schemas import tensors_in

_BYTES_PER_4BIT_WEIGHT = 0.52
# The loss holds float32 logits, their log-softmax and a gradient.
_LOSS_BYTES_PER_LOGIT = 12
# The switch's name today, and in older releases.
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
_REST = "activations and the rest"


class _Run(NamedTuple):
    model: Any
    # None outside Trainer.
    settings: Any
    optimizer: Any
    tokens: int


def account(arguments: Sequence[Any], backend: Backend) -> str:
    """`arguments` are those of the call that failed. They hold a trainer or a model, and perhaps a batch."""
    run = _read(arguments)

    def size(tensors: Iterable[Any]) -> int:
        """Views count once. A packed weight would expand if asked for its storage."""
        here = [one for one in tensors if isinstance(one, Tensor) and backend.owns(one.device)]
        sizes: dict[int, int] = {}
        for one in here:
            key = id(one if hasattr(one, "held_bytes") or one._base is None else one._base)
            sizes[key] = max(sizes.get(key, 0), getattr(one, "held_bytes", one.nbytes))
        return sum(sizes.values())

    weights = list(run.model.parameters())
    held = {
        "weights": size([*weights, *run.model.buffers()]),
        "gradients": size(weight.grad for weight in weights),
        "optimizer": size(tensors_in(list(getattr(run.optimizer, "state", {}).values()))),
    }
    if (allocated := backend.allocated_memory()) is not None:
        held[_REST] = max(0, allocated - sum(held.values()))
    holders = (
        ", ".join(f"{name} {_text(count)}" for name, count in _largest_first(held))
        or "nothing of the model's"
    )
    savings = [
        f"\n  {_text(count):>10}  {switch}" for switch, count in _largest_first(_savings(run, held, backend))
    ]
    advice = f"Estimated savings, the largest first:{''.join(savings[:3])}\n" if savings else ""
    return f"on {backend.name} now: {holders}.\n{advice}A smaller batch or shorter texts also need less."


def _read(arguments: Sequence[Any]) -> _Run:
    if not hasattr(trainer := arguments[0], "training_step") or isinstance(trainer, torch.nn.Module):
        return _Run(next(one for one in arguments if isinstance(one, torch.nn.Module)), None, None, 0)
    batches = [one["input_ids"] for one in arguments if isinstance(one, Mapping) and "input_ids" in one]
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it
    return _Run(trainer.model, trainer.args, optimizer, sum(batch.numel() for batch in batches))


def _savings(run: _Run, held: dict[str, int], backend: Backend) -> dict[str, float]:
    """The bytes that each unused switch would save, counting what the step has yet to allocate."""
    model, savings = run.model, {}
    is_training = model.training and run.settings is not None
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) * is_training
    has_small_state = type(run.optimizer).__module__.startswith("bitsandbytes")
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
        if run.settings is None and not model.training and not backend.shares_host_memory:
            # In generation, the rest is mostly the cache of keys and values.
            savings['cache_implementation="offloaded"'] = held.get(_REST, 0)
        return savings
    depth = _setting(model, "num_hidden_layers") or 1
    if not has_small_state:
        savings['optim="adamw_8bit"'] = 0.75 * state
    if head is not None and not run.settings.use_liger_kernel:
        savings["use_liger_kernel=True"] = run.tokens * _setting(model, "vocab_size") * _LOSS_BYTES_PER_LOGIT
    checkpointing = next(name for name in _CHECKPOINTING if hasattr(run.settings, name))
    if not getattr(model, f"is_{checkpointing}", False):
        savings[f"{checkpointing}=True"] = held.get(_REST, 0) * (1 - 1 / depth)
    elif getattr(run.settings, "activation_offloading", None) is False:
        inputs = run.tokens * _setting(model, "hidden_size") * depth * model.dtype.itemsize
        savings["activation_offloading=True"] = 0 if backend.shares_host_memory else inputs
    return savings


def _setting(model: Any, name: str) -> int:
    return getattr(model.config.get_text_config(), name, 0) if hasattr(model, "config") else 0


def _largest_first(sizes: dict[str, Any]) -> list[tuple[str, float]]:
    return sorted(((name, count) for name, count in sizes.items() if count > 0), key=lambda pair: -pair[1])


def _text(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
