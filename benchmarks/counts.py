"""What a Trainer step and a generated token ask of a device, stock beside patched.

By default it counts on the simulated devices. A count is no time: `--time` measures that, on a real device.
Exits 1 when a goal is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from rich.console import Console
from rich.table import Table

MEASURES = ("syncs", "calls", "fallbacks", "shapes")
# The first steps build the optimizer's state and probe the device.
WARM_UP, MEASURED = 2, 8
Figures = dict[str, dict[str, Any]]


def measure(is_timed: bool, units: list[str]) -> Figures:
    import torch
    import workloads

    import hf_anydevice

    device, figures = hf_anydevice.device(), {}
    jobs = [("step", name) for name in workloads.TRAINED] + [("token", name) for name in workloads.GENERATING]
    for unit, name in (job for job in jobs if job[0] in units):
        meter, marks = None if is_timed else _meter(device), []

        def tick(number: int, meter: Any = meter, marks: list[Any] = marks) -> None:
            if meter is None:
                torch.ones(1, device=device).cpu()  # waits for the queue, on any backend
            marks.append(time.perf_counter() if meter is None else meter.totals())

        try:
            with meter or contextlib.nullcontext():
                if unit == "step":
                    workloads.train(name, WARM_UP + MEASURED, tick)
                else:
                    workloads.generate(name, device, WARM_UP + MEASURED - 1, tick)
        except Exception as error:  # stock does not run everywhere
            figures[f"{name}, a {unit}"] = {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}
            continue
        marks = marks[WARM_UP - 1 :]
        if is_timed:
            found = {"ms": 1000 * statistics.median(end - start for start, end in pairwise(marks))}
        else:
            found = {key: (marks[-1][key] - marks[0][key]) / MEASURED for key in MEASURES}
        figures[f"{name}, a {unit}"] = found
    return figures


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


def misses(device: str, stock: Figures, patched: Figures) -> Iterator[str]:
    for work, ours in patched.items():
        if "error" in ours:
            yield f"{work} fails: {ours['error']}"
            continue
        theirs, is_token = stock[work], work.endswith("token")
        bounds = {key: theirs[key] for key in MEASURES if key in theirs}
        if "calls" in ours and is_token:
            bounds["syncs"] = 1
        elif "calls" in ours and device == "mps":
            bounds["syncs"] = 0
        if device == "mps" and "calls" in theirs and (is_token or work.startswith("lora")):
            bounds["calls"] *= 0.8 if is_token else 0.85
        for key, bound in bounds.items():
            if ours[key] > bound:
                yield f"{work}: {ours[key]:g} {key}, and the goal is {bound:g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="append", metavar="PROFILE", help="default: mps, rocm and mlu")
    parser.add_argument("--device", help="a real one, as HF_ANYDEVICE_DEVICE names it")
    parser.add_argument("--time", action="store_true", help="milliseconds in place of counts; needs --device")
    parser.add_argument("--only", action="append", choices=("step", "token"))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.time, options.only or ["step", "token"])))
        return 0
    if options.time and not options.device:
        parser.error("a simulated device's times mean nothing, so --time needs --device")

    console, missed = Console(width=None if sys.stdout.isatty() else 120), []
    variable = "HF_ANYDEVICE_DEVICE" if options.device else "HF_ANYDEVICE_SIMULATE"
    columns = ("ms",) if options.time else MEASURES
    for device in [options.device] if options.device else options.simulate or ["mps", "rocm", "mlu"]:
        sides = [in_a_process({variable: device, "HF_ANYDEVICE": on}) for on in "01"]
        kind = "real" if options.device else "simulated"
        table = Table(f"{device} ({kind}), stock > patched", *columns, box=None)
        for work in sides[0]:
            cells = (
                [f"{side[work][key]:.4g}" if key in side[work] else "fails" for side in sides]
                for key in columns
            )
            table.add_row(work, *map(" > ".join, cells))
        console.print(table)
        for work, figures in sides[0].items():
            if "error" in figures:
                console.print(f"stock, {work}: {figures['error']}", markup=False)
        missed += [f"Missed on {device}, {miss}" for miss in misses(device, *sides)]
    console.print(*missed, sep="\n", markup=False)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
