"""Runs a probe so that the user's program notices nothing but the wait."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ..ops import schemas
from ..ops.trials.apart import in_own_thread

if TYPE_CHECKING:
    from .row import Erratum

_Result = TypeVar("_Result")
# The faults are gross, so these leave room for any order of summing, and for TF32.
_TOLERANCE, _TOLERANCE_IN_HALF = 0.01, 0.06


class _Thread(threading.local):
    is_probing = False
    # While a probe looks at the device's own kernels.
    is_unmended = False


thread = _Thread()


def apart(work: Callable[[], _Result]) -> _Result:
    def probe() -> _Result:
        thread.is_probing = True
        return work()

    return in_own_thread(probe)


@contextlib.contextmanager
def unmended() -> Iterator[None]:
    thread.is_unmended = True
    try:
        yield
    finally:
        thread.is_unmended = False


def is_right(erratum: Erratum, device: torch.device) -> bool:
    """Raises what the probe raises."""
    assert erratum.probe is not None
    answer = erratum.probe(device)
    if isinstance(answer, bool):
        return answer
    return agrees(answer, erratum.probe(torch.device("cpu")))


def agrees(answer: Any, expected: Any) -> bool:
    found, wanted = schemas.tensors_in(answer), schemas.tensors_in(expected)
    return len(found) == len(wanted) and all(map(_is_close, found, wanted))


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    found, wanted = found.contiguous().cpu(), wanted.contiguous().cpu()
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not wanted.is_floating_point():
        return torch.equal(found, wanted)
    tolerance = _TOLERANCE_IN_HALF if wanted.element_size() < 4 else _TOLERANCE
    typical = float(wanted.float().nan_to_num(0, 0, 0).abs().mean())
    return torch.allclose(found.float(), wanted.float(), tolerance, tolerance * typical, equal_nan=True)
