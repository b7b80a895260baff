"""Random numbers."""

from __future__ import annotations

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import beside, host

_SHARE_OF_ZEROS = 3e-8


@fault("192577 159103 192621", "exponential multinomial", torch="<2.14", probe=False)
def exponential_gives_zero(call: Call) -> None:
    """3 exponential numbers in 10^8 are zero. `multinomial` divides by them, and draws what it must not."""
    if call.name == "exponential":
        drawn = call.result
        drawn.masked_fill_(drawn < _SHARE_OF_ZEROS / call.lambd, 0)
    elif _races_exponentials(call):
        waits = torch.empty_like(call.self).exponential_(generator=call.generator)
        speeds = host(call.self) / host(waits)
        first = speeds.argmax(-1, keepdim=True) if call.num_samples == 1 else speeds.topk(call.num_samples)[1]
        call.answer(beside(call.self, first))


def _races_exponentials(call: Call) -> bool:
    """A call that torch would refuse is left for it to refuse."""
    odds, count = host(call.self), call.num_samples
    if odds.dim() not in (1, 2) or not odds.numel() or not odds.is_floating_point():
        return False
    is_valid = odds.min() >= 0 and odds.max() < torch.inf and odds.sum(-1).all()
    return bool(is_valid) and 0 < count <= odds.shape[-1] and (count == 1 or not call.replacement)
