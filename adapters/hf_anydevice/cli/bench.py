"""`hf-anydevice bench`: the device against the CPU, on a real model."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._messages import UsageError
from ..diagnose._simulation import is_simulated

if TYPE_CHECKING:
    from ..diagnose.bench.display import Run
    from ..diagnose.bench.results import Plan

_TASKS = {"train": "train", "generate": "generate"}
_DTYPES = {name: name for name in ("float32", "float16", "bfloat16")}
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_LARGEST_BATCH, _LONGEST = 4096, 131072
# Batch sizes, dtypes and length. A simulated run can only show that the command works, so it is kept short.
_DEFAULTS = [1, 4, 16], list(_DTYPES), 64
_DEFAULTS_IF_SIMULATED = [1, 2], ["float32", "bfloat16"], 8


def add_to(commands: Any) -> None:
    parser = commands.add_parser("bench", help="compare the device with the CPU, and patched with stock")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        metavar="NAME",
        help="a language model on the Hub, or its folder (default: %(default)s)",
    )
    parser.add_argument(
        "--task", type=_list_of(_one_of(_TASKS)), default=list(_TASKS), help="default: train,generate"
    )
    parser.add_argument(
        "--batch-size", type=_list_of(_within(1, _LARGEST_BATCH)), metavar="N,N", help="default: 1,4,16"
    )
    parser.add_argument(
        "--dtype",
        type=_list_of(_one_of(_DTYPES | _SHORT_DTYPES)),
        help="for the device (default: float32,float16,bfloat16)",
    )
    parser.add_argument(
        "--length", type=_within(2, _LONGEST), metavar="N", help="tokens a sample (default: 64)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a chart")
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    from rich.console import Console

    from ..diagnose.bench import display
    from ..diagnose.bench.results import Plan

    for library in ("torch", "transformers"):
        if importlib.util.find_spec(library) is None:
            raise UsageError(f"bench needs {library}. `hf-anydevice doctor` says what to install.")
    batch_sizes, dtypes, length = _DEFAULTS_IF_SIMULATED if is_simulated() else _DEFAULTS
    batch_sizes = sorted(options.batch_size or batch_sizes)
    plan = Plan(
        options.model.strip(), options.task, batch_sizes, options.dtype or dtypes, options.length or length
    )
    with contextlib.redirect_stdout(sys.stderr):  # a library that prints must not spoil the JSON
        run, was_interrupted = _measure(plan)
    if options.json:
        print(json.dumps(display.as_json(run), indent=2))
    else:
        display.show(run, Console())
    return 130 if was_interrupted else int(any(measurement.error for measurement in run.measurements))


def _measure(plan: Plan) -> tuple[Run, bool]:
    """Also says whether Ctrl-C cut it short. What was measured until then is kept."""
    import torch
    import transformers
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    import hf_anydevice

    from ..diagnose._devices import name_of
    from ..diagnose.bench import runner, workloads
    from ..diagnose.bench.display import Run

    transformers.logging.set_verbosity_error()
    device = hf_anydevice.device()
    model = workloads.load(plan)
    cases = runner.cases_for(plan, model, device)
    results = runner.measure_all(model, cases, plan.length)
    measurements = []
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    # Redrawn only between cases: a drawing thread would take time from the steps.
    progress = Progress(*columns, console=console, transient=True, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), progress:
        bar = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            label = f"{case.task}, batch size {case.batch_size}, {case.device} {case.dtype}"
            progress.update(bar, completed=done, description=label, refresh=True)
            if not console.is_terminal:
                console.print(f"{done + 1}/{len(cases)} {label}", highlight=False)
            measurements.append(next(results))
    versions = {module.__name__: str(module.__version__) for module in (torch, transformers, hf_anydevice)}
    run = Run(
        plan, str(device), name_of(device), is_simulated(), torch.get_num_threads(), versions, measurements
    )
    return run, len(measurements) < len(cases)


def _list_of(read: Callable[[str], Any]) -> Callable[[str], Sequence[Any]]:
    return lambda text: list(dict.fromkeys(map(read, text.replace(",", " ").split() or [text])))


def _one_of(meanings: dict[str, str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in meanings:
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(meanings)}")
        return meanings[text.lower()]

    return read


def _within(lowest: int, highest: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        with contextlib.suppress(ValueError):
            if lowest <= int(text) <= highest:
                return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")

    return read
