"""Times decoding from packed weights beside whole ones, and the memory's bandwidth that bounds both."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ...backends import Backend
from ...kernels import ladder
from ...memory.packed.matrix import Matrix
from .._simulation import is_simulated
from ..kernels import half_precision
from . import llama
from .results import OUT_OF_MEMORY, Decoder, Decoding

_RUNS = 3
# A run has so many tokens that it takes about this long.
_SECONDS, _FEWEST_TOKENS, _MOST_TOKENS = 1.0, 2, 64
# Far more than any cache holds.
_COPIED_BYTES = 2**29


def measure(backend: Backend, device: torch.device) -> Decoding:
    """A simulated run can only show that this works, so it is kept small."""
    name, sizes, copied = "Llama 3.2 1B's shape", llama.LLAMA_1B, _COPIED_BYTES
    if is_simulated():
        name, sizes, copied = "a tiny Llama", llama.TINY, 2**18
    dtype = half_precision(device)
    decoders = [_decoder(sizes, backend, device, dtype, is_packed) for is_packed in (True, False)]
    return Decoding(name, _bandwidth(copied, backend, device), tuple(decoders))


def _decoder(
    sizes: dict[str, int], backend: Backend, device: torch.device, dtype: torch.dtype, is_packed: bool
) -> Decoder:
    weights = "4-bit" if is_packed else str(dtype).removeprefix("torch.")
    try:
        _release(backend)
        model = llama.build(sizes, device, dtype, is_packed)
        prompt = torch.ones(1, 1, dtype=torch.int64, device=device)

        def seconds_for(tokens: int) -> float:
            options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens}
            return _seconds(lambda: model.generate(prompt, **options), backend)

        seconds_for(_FEWEST_TOKENS)  # with the kernels' trials
        tokens = int(_SECONDS * _FEWEST_TOKENS / seconds_for(_FEWEST_TOKENS))
        tokens = _FEWEST_TOKENS if is_simulated() else min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS)
        seconds_for(tokens)  # a Mac compiles a graph for each length of the cache
        speed = tokens / statistics.median(seconds_for(tokens) for _ in range(_RUNS))
        return Decoder(weights, llama.weight_bytes(model), speed, _rungs(model, dtype) if is_packed else "")
    except Exception as error:  # the other model is still worth having
        if backend.is_out_of_memory(error):
            return Decoder(weights, limit=OUT_OF_MEMORY)
        return Decoder(weights, error=f"{type(error).__name__}: {error}".strip().partition("\n")[0])


def _rungs(model: Any, dtype: torch.dtype) -> str:
    def name(operand: Any) -> str:
        (band,) = operand.bands(with_kernels=True)
        return (band.choose("product", dtype, 1) or ladder.NO_KERNEL).rung.name

    matrices = {one.layout: one for one in model.modules() if isinstance(one, Matrix)}
    return " and ".join(sorted({matrix(name) for matrix in matrices.values()}))


def _bandwidth(size: int, backend: Backend, device: torch.device) -> float | None:
    """Bytes read and written a second by the fastest of a few copies. None if they do not fit."""
    try:
        _release(backend)
        source = torch.ones(size // 4, dtype=torch.float32, device=device)
        target = torch.empty_like(source)

        def copy() -> None:
            """Several at once, so that the wait for the device counts for little."""
            for _ in range(8):
                target.copy_(source)

        return 2 * 8 * size / min(_seconds(copy, backend) for _ in range(_RUNS + 1))
    except RuntimeError as error:
        if not backend.is_out_of_memory(error):
            raise
        return None


def _release(backend: Backend) -> None:
    gc.collect()
    backend.empty_cache()


def _seconds(work: Callable[[], object], backend: Backend) -> float:
    backend.synchronize()
    start = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - start
