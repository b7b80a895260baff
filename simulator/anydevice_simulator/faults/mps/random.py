"""Random numbers."""

from __future__ import annotations

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import as_if_contiguous, beside, host

_FILLS = "normal uniform bernoulli"
_SHARE_OF_ZEROS = 3e-8


@fault("165257 165267", _FILLS, torch="<2.10", system="<15")
def strided_random_fill_unwritten(call: Call) -> None:
    """Random fills leave a tensor that is not contiguous as it was."""
    if call.written and not call.target.is_contiguous():
        call.skip()


@fault("147624 147740 147667", _FILLS, torch="<2.7")
def random_repeats_past_four_dimensions(call: Call) -> None:
    """Random fills repeat the same numbers along all but the last four dimensions."""
    if call.written and call.target.dim() > 4 and call.target.numel():
        drawn = call.result
        drawn.copy_(drawn[(0,) * (drawn.dim() - 4)].clone())


@fault("141515", "multinomial", torch="<2.7")
def multinomial_ignores_strides(call: Call) -> None:
    """`multinomial` reads its probabilities as if they were contiguous."""
    if not call.self.is_contiguous():
        call.change(self=as_if_contiguous(call.self).abs())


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
