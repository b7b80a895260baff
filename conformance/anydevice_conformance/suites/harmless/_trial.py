"""One case on one device: what a program is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _families
from ._host import HostMeter
from ._meter import Meter

# Tensors, lists of them, and anything else that compares with `==`.
Values = dict[str, Any]


class Case(NamedTuple):
    feature: str
    family: str
    is_padded: bool
    size: str

    @property
    def name(self) -> str:
        return f"{self.feature}-{self.family}-{'padded' if self.is_padded else 'full'}-{self.size}"


class Trial:
    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.family = _families.FAMILIES[case.family]
        self.size = _families.size_of(self.family, case.size)
        self.meter = Meter(device)
        self.host = HostMeter(device, self.meter.costs)

    def model(self, **settings: Any) -> Any:
        with self.host.paused():
            return _families.build(self.family, self.size, **settings).to(self.device).train()

    def batch(self) -> dict[str, Tensor]:
        inputs = _families.batch(self.family, self.size, self.case.is_padded)
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def labelled_batch(self) -> dict[str, Tensor]:
        inputs = self.batch()
        return {**inputs, "labels": _families.labels(inputs)}

    def positioned_batch(self) -> dict[str, Tensor]:
        """With the position ids that generation and training loops work out from the padding."""
        inputs = self.batch()
        if self.family.kind in ("encoder", "decoder"):
            mask = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
            inputs["position_ids"] = (mask.cumsum(-1) - 1).masked_fill(mask == 0, 1)
        return inputs

    def of_embeddings(self) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """The logits as a function of the input embeddings, and a point at which to differentiate it."""
        model, inputs = self.model(), self.batch()
        point = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
        return lambda embeddings: model(inputs_embeds=embeddings, **inputs)[0], point


def gradients(model: torch.nn.Module) -> list[Tensor]:
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


def step(model: Any, inputs: dict[str, Tensor]) -> Values:
    """Forward and backward. Without labels, the loss is one that every logit has a part in."""
    output = model(**inputs)[0]
    (output if "labels" in inputs else output.float().sin().mean()).backward()
    return {"output": output, "gradients": gradients(model)}
