"""Runs a probe so that the user's program notices nothing but the wait."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ..backends import Backend
from ..backends.probes import silently
from ..ops import schemas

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
    """In a thread of its own: torch keeps modes, autocast, hooks, tracers and profilers for each thread."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        thread.is_probing = True
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=run, name="hf-anydevice probes")
    worker.start()
    worker.join()
    return outcome.result()


@contextlib.contextmanager
def leaving_no_trace(backend: Backend, device: torch.device) -> Iterator[None]:
    with silently(), backend.selected(device.index or 0):
        peak = backend.peak_memory()
        try:
            yield
        finally:
            backend.empty_cache()
            if peak is not None and (backend.peak_memory() or 0) > peak:
                # A peak cannot be set, only reset and reached again.
                backend.reset_peak_memory()
                rest = max(0, peak - (backend.allocated_memory() or 0))
                torch.empty(rest, dtype=torch.uint8, device=device)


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
