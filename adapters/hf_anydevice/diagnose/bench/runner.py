"""Times each case after a warm-up, and waits for the device before it reads the clock."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import hf_anydevice

from ... import backends
from ..._messages import UsageError
from .._devices import name_of, synchronize
from .._simulation import is_simulated
from ..kernels import may_have_kernels
from . import decoding, workloads
from .display import Run
from .memory import TensorPeak
from .results import OUT_OF_MEMORY, Case, Measurement, Plan

# The optimizer's state appears in the first step, so only the second has the true peak.
_WARM_UP_STEPS = 2
_FEWEST_STEPS, _MOST_STEPS = 3, 30
_ENOUGH_SECONDS = 1.5


def run(plan: Plan) -> tuple[Run, bool]:
    """Also returns whether Ctrl-C cut the run short. What was measured until then is kept."""
    transformers.logging.set_verbosity_error()
    device = hf_anydevice.device()
    backend = backends.for_device(device)
    decodes = "packed" in plan.tasks and backend is not None and may_have_kernels(backend)
    if not (plan.needs_model or decodes):
        raise UsageError(f"this package has no kernels for packed weights on {device}. Try --task generate.")
    model = workloads.load(plan) if plan.needs_model else None
    cases = cases_for(plan, model, device) if plan.needs_model else []
    results = measure_all(model, cases, plan.length)
    measurements, decoded = [], None
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    # The bar is redrawn only between cases, because a drawing thread would take time from the steps.
    progress = Progress(*columns, console=console, transient=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), progress:
        bar = progress.add_task("", total=len(cases) + decodes)
        for done, case in enumerate(cases):
            label = f"{case.task}, batch size {case.batch_size}, {case.device} {case.dtype}"
            progress.update(bar, completed=done, description=label, refresh=True)
            if not console.is_terminal:
                console.print(f"{done + 1}/{len(cases)} {label}", highlight=False)
            measurements.append(next(results))
        if backend is not None and decodes:
            progress.update(bar, completed=len(cases), description="packed weights", refresh=True)
            decoded = decoding.measure(backend, device)
    versions = {module.__name__: str(module.__version__) for module in (torch, transformers, hf_anydevice)}
    machine = str(device), name_of(device), is_simulated(), torch.get_num_threads()
    was_interrupted = len(measurements) < len(cases) or (decodes and decoded is None)
    return Run(plan, *machine, versions, measurements, decoded), was_interrupted


def cases_for(plan: Plan, model: Any, device: torch.device) -> list[Case]:
    tasks = [task for task in plan.tasks if task == "train" or (task == "generate" and _generates(model))]
    if not tasks:
        raise UsageError(f"{plan.model} is an encoder, and cannot generate. Use --task train.")
    # Most CPUs emulate half precision, so a baseline in it would flatter the device.
    sides = [("cpu", "float32"), *((str(device), dtype) for dtype in plan.dtypes if device.type != "cpu")]
    return [Case(task, *side, size) for task, size, side in itertools.product(tasks, plan.batch_sizes, sides)]


def measure_all(model: Any, cases: Sequence[Case], length: int) -> Iterator[Measurement]:
    too_large = set()
    for case in cases:
        series = case.task, case.device, case.dtype
        measurement = (
            Measurement(case, limit=OUT_OF_MEMORY) if series in too_large else _try(model, case, length)
        )
        if measurement.limit == OUT_OF_MEMORY:
            too_large.add(series)
        if case.device != "cpu" and not measurement.limit and _has_fixes():
            hf_anydevice.deactivate()
            try:
                measurement = dataclasses.replace(measurement, stock=_try(model, case, length))
            finally:
                hf_anydevice.activate()
        yield measurement


def _has_fixes() -> bool:
    return any(fix.state == "applied" for fix in hf_anydevice.status())


def _generates(model: Any) -> bool:
    return model.can_generate() and not type(model).__name__.endswith("ForMaskedLM")


def _try(model: Any, case: Case, length: int) -> Measurement:
    backend = backends.for_device(torch.device(case.device))
    try:
        gc.collect()
        if backend is not None:
            backend.empty_cache()
            if case.dtype != "float32" and (reason := backend.why_no_autocast(getattr(torch, case.dtype))):
                return Measurement(case, limit=reason)
        return _measure(workloads.prepare(model, case, length), case, backend)
    except Exception as error:  # one case's failure is a result, and the others are still worth having
        if _is_out_of_memory(error, backend):
            return Measurement(case, limit=OUT_OF_MEMORY)
        return Measurement(case, error=f"{type(error).__name__}: {error}".strip().partition("\n")[0])


def _is_out_of_memory(error: Exception, backend: backends.Backend | None) -> bool:
    if backend is not None:
        return backend.is_out_of_memory(error)
    return isinstance(error, torch.cuda.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def _measure(workload: workloads.Workload, case: Case, backend: backends.Backend | None) -> Measurement:
    device = torch.device(case.device)
    peak = _warm_up(workload, device, backend)
    seconds: list[float] = []
    while len(seconds) < _FEWEST_STEPS or (len(seconds) < _MOST_STEPS and sum(seconds) < _ENOUGH_SECONDS):
        synchronize(device)
        start = time.perf_counter()
        result = workload.step()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    if not result.cpu().isfinite().all():
        reason = "the results are not finite"
        # Some models, T5 among them, overflow float16 on any device.
        return Measurement(case, limit=reason) if case.dtype == "float16" else Measurement(case, error=reason)
    return Measurement(case, workload.tokens, tuple(seconds), peak)


def _warm_up(
    workload: workloads.Workload, device: torch.device, backend: backends.Backend | None
) -> int | None:
    """Also returns the peak memory: counting it is too slow for the timed steps."""
    runtime = backend if backend is not None and backend.peak_memory() is not None else None
    counter = TensorPeak(device.type, itertools.chain(workload.model.parameters(), workload.model.buffers()))
    if runtime is not None:
        runtime.reset_peak_memory()
    with counter if runtime is None else contextlib.nullcontext():
        for _ in range(_WARM_UP_STEPS):
            workload.step()
    return counter.peak if runtime is None else runtime.peak_memory()
