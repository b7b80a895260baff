"""What a Trainer step and a generated token ask of a device and of Python, stock beside patched.

By default it counts on the simulated devices. A count is no time: `--time` measures that, on a real device.
Exits 1 when a goal is missed.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType
from typing import Any

from rich.console import Console
from rich.table import Table

MEASURES = ("syncs", "operators", "fallbacks", "shapes")
PYTHON_CALLS = "Python calls"
# Patched over stock, for a token of any model and for a step with LoRA.
MOST_PYTHON_CALLS = 1.1
# A fix for speed replaces one slow kernel or wait in these by a few fast operators.
_TRADES_OPERATORS = ("experts, a step", "delta-net, a step")
# The first steps build the optimizer's state and probe the device.
WARM_UP, MEASURED = 2, 8
Figures = dict[str, dict[str, Any]]


def measure(is_timed: bool, units: list[str], models: list[str] | None) -> Figures:
    import workloads

    import hf_anydevice

    device, figures = hf_anydevice.device(), {}
    jobs = [("step", name) for name in workloads.TRAINED] + [("token", name) for name in workloads.GENERATING]
    for unit, name in jobs:
        if unit not in units or (models and name not in models):
            continue
        if unit == "step":
            work = functools.partial(workloads.train, name, WARM_UP + MEASURED)
        else:
            work = functools.partial(workloads.generate, name, device, WARM_UP + MEASURED - 1)
        try:
            # In two runs, because the meter of operators is itself written in Python.
            found = (
                _time(work, device)
                if is_timed
                else _count(work, _meter(device)) | _count(work, PythonCalls())
            )
        except Exception as error:  # stock does not run everywhere
            found = {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}
        figures[f"{name}, a {unit}"] = found
    return figures


def _time(work: Any, device: Any) -> dict[str, Any]:
    import torch

    times = []

    def tick(_: int) -> None:
        torch.ones(1, device=device).cpu()  # waits for the queue, on any backend
        times.append(time.perf_counter())

    work(tick)
    return {"ms": 1000 * statistics.median(end - start for start, end in pairwise(times[WARM_UP - 1 :]))}


def _count(work: Any, meter: Any) -> dict[str, Any]:
    totals = []
    with meter:
        work(lambda _: totals.append(meter.totals()))
    return {key: (last - totals[WARM_UP - 1][key]) / MEASURED for key, last in totals[-1].items()}


class PythonCalls:
    """Counts the Python functions that are entered, but not the simulator's or those that it calls."""

    def __init__(self) -> None:
        self._count = 0
        self._in_simulator: FrameType | None = None

    def __enter__(self) -> None:
        sys.setprofile(self._see)

    def __exit__(self, *_: object) -> None:
        sys.setprofile(None)

    def _see(self, frame: FrameType, event: str, _: object) -> None:
        if event == "return" and frame is self._in_simulator:
            self._in_simulator = None
        elif event == "call" and self._in_simulator is None:
            if "anydevice_simulator" in frame.f_code.co_filename:
                self._in_simulator = frame
            else:
                self._count += 1

    def totals(self) -> dict[str, int]:
        return {PYTHON_CALLS: self._count}


def _meter(device: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_leaves

    import hf_anydevice
    from anydevice_conformance.suites.harmless._meter import Meter
    from hf_anydevice.ops.cpu import operators_without_kernel

    class Counting(Meter):
        def __init__(self) -> None:
            super().__init__(device)
            self.signatures: set[object] = set()
            self.fallbacks = 0

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            if not func.is_view and any(tensor.device.type == device.type for tensor in tensors):
                self.signatures.add((func, *((tensor.shape, tensor.dtype) for tensor in tensors)))
                self.fallbacks += func.name().removeprefix("aten::") in missing
            return super().__torch_dispatch__(func, types, args, kwargs)

        def totals(self) -> Counter[str]:
            counts = (
                self.costs.syncs.total(),
                self.costs.operators.total(),
                self.fallbacks,
                len(self.signatures),
            )
            return Counter(dict(zip(MEASURES, counts, strict=True)))

    # With the fixes on, the missing operators have been given kernels that go to the CPU.
    hf_anydevice.deactivate()
    missing = set(operators_without_kernel(torch._C._dispatch_key_for_device(device.type)))
    hf_anydevice.activate()
    return Counting()


def in_a_process(variables: dict[str, str]) -> Figures:
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "USE_HUB_KERNELS": "0"}
    command = [sys.executable, __file__, "--child", *sys.argv[1:]]
    finished = subprocess.run(
        command, env=os.environ | quiet | variables, capture_output=True, text=True, check=False
    )
    if finished.returncode:
        sys.exit(finished.stderr[-2000:])
    return json.loads(finished.stdout.splitlines()[-1])


def misses(stock: Figures, patched: Figures) -> Iterator[str]:
    for work, ours in patched.items():
        if "error" in ours:
            yield f"{work} fails: {ours['error']}"
            continue
        theirs = stock[work]
        bounded = ("syncs", "fallbacks") if work in _TRADES_OPERATORS else MEASURES
        bounds = {key: theirs[key] for key in bounded if key in theirs}
        if PYTHON_CALLS in theirs and (work.endswith("token") or work.startswith("lora")):
            bounds[PYTHON_CALLS] = MOST_PYTHON_CALLS * theirs[PYTHON_CALLS]
        for key, bound in bounds.items():
            if ours[key] > bound:
                yield f"{work}: {ours[key]:g} {key}, and the goal is {bound:g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--simulate",
        action="append",
        metavar="PROFILE[,KEY=VALUE...]",
        help="as in HF_ANYDEVICE_SIMULATE, such as mps,faults=all (default: mps, rocm and mlu)",
    )
    parser.add_argument("--device", help="a real one, as HF_ANYDEVICE_DEVICE names it")
    parser.add_argument("--time", action="store_true", help="milliseconds in place of counts; needs --device")
    parser.add_argument("--only", action="append", choices=("step", "token"))
    parser.add_argument(
        "--model", action="append", choices=("lora", "encoder", "experts", "delta-net", "whisper")
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.time, options.only or ["step", "token"], options.model)))
        return 0
    if options.time and not options.device:
        parser.error("a simulated device's times mean nothing, so --time needs --device")

    console, missed = Console(width=None if sys.stdout.isatty() else 120), []
    variable = "HF_ANYDEVICE_DEVICE" if options.device else "HF_ANYDEVICE_SIMULATE"
    columns = ("ms",) if options.time else (*MEASURES, PYTHON_CALLS)
    for device in [options.device] if options.device else options.simulate or ["mps", "rocm", "mlu"]:
        sides = [in_a_process({variable: device, "HF_ANYDEVICE": on}) for on in "01"]
        kind = "real" if options.device else "simulated"
        table = Table(f"{device} ({kind}), stock > patched", *columns, box=None)
        for work in sides[0]:
            cells = (
                [f"{side[work][key]:.5g}" if key in side[work] else "fails" for side in sides]
                for key in columns
            )
            table.add_row(work, *map(" > ".join, cells))
        console.print(table)
        for work, figures in sides[0].items():
            if "error" in figures:
                console.print(f"stock, {work}: {figures['error']}", markup=False)
        missed += [f"Missed on {device}, {miss}" for miss in misses(*sides)]
    console.print(*missed, sep="\n", markup=False)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
