"""Padding."""

from __future__ import annotations

from ..call import Call
from ..catalogue import fault

_PADS = (
    "constant_pad_nd reflection_pad3d replication_pad3d reflection_pad3d_backward replication_pad3d_backward"
)


@fault("194922 139823 194944 195147", _PADS, torch="<2.15")
def pad_of_large_frames(call: Call) -> None:
    """Padding five or more dimensions loses the data, if 65,536 elements lie behind the padded dimension."""
    amounts = call.pad if call.name == "constant_pad_nd" else call.padding
    # torch pads more than three dimensions by copying, without Apple's kernel.
    if call.self.dim() < 5 or len(amounts) > 6 or not any(amounts):
        return
    shape = call.grad_output.shape if call.name.endswith("backward") else call.result.shape
    unpadded = next(place for place, amount in enumerate(amounts) if amount) // 2
    if max(shape[-1], shape[len(shape) - unpadded :].numel()) >= 2**16:
        call.result.fill_(call.given.get("value", 0))
