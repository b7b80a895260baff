"""Faults of the runtime beneath many operators."""

from __future__ import annotations

import threading
import time

from torch import Tensor

from ..call import Call
from ..catalogue import fault
from ..effects import abort

_launching = threading.RLock()


@fault("135598 149325 154828", "add sub mul div native_group_norm bmm", torch="<2.9", probe=False)
def huge_tensor_aborts(call: Call) -> None:
    """Arithmetic, `group_norm` and `bmm` abort on a tensor of more than 4 GiB."""
    if any(isinstance(part, Tensor) and part.nbytes > call.limit(2**32) for part in call.given.values()):
        abort("MPSNDArray.mm: failed assertion `Error: total bytes of NDArray > 2**32'")


@fault("huggingface/transformers#48029 167541 197836", "copy add mul mm linear", chips="", probe=False)
def threads_race(call: Call) -> None:
    """Two threads that launch kernels at once abort the process. A real race is lost less often."""
    if call.name == "copy" and call.self.dtype == getattr(call.src, "dtype", None):
        return  # Metal moves these bytes without a kernel
    if not _launching.acquire(blocking=False):
        abort("failed assertion `A command encoder is already encoding to this command buffer'")
    try:
        time.sleep(0.001)  # lets another thread in
        call.run()
    finally:
        _launching.release()
