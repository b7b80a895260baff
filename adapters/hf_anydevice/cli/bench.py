"""`hf-anydevice bench`: compares the speed of the device and the CPU on a real model."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from rich.console import Console

from ..diagnose._simulation import is_simulated
from ..diagnose.bench import display
from ..diagnose.bench.results import Plan
from ._arguments import require, whole_number

_MODEL = "distilbert/distilgpt2"
_TASKS = {name: name for name in ("train", "generate", "packed")}
_DTYPES = {name: name for name in ("float32", "float16", "bfloat16")}
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_LARGEST_BATCH, _LONGEST = 4096, 131072
# Batch sizes, dtypes and length. A simulated run can only show that the command works, so it is kept short.
_DEFAULTS = [1, 4, 16], list(_DTYPES), 64
_DEFAULTS_IF_SIMULATED = [1, 2], ["float32", "bfloat16"], 8


def add_to(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time the device against the CPU, with the fixes on and off")
    parser.add_argument(
        "--model",
        metavar="NAME",
        help=f"a language model on the Hub, or its folder (default: {_MODEL})",
    )
    parser.add_argument(
        "--task",
        type=_list_of(_one_of(_TASKS)),
        help="train, generate, or packed, which downloads nothing (default: all; with --model, not packed)",
    )
    parser.add_argument(
        "--batch-size", type=_list_of(whole_number(1, _LARGEST_BATCH)), metavar="N,N", help="default: 1,4,16"
    )
    parser.add_argument(
        "--dtype",
        type=_list_of(_one_of(_DTYPES | _SHORT_DTYPES)),
        help="dtypes to try on the device (default: float32,float16,bfloat16)",
    )
    parser.add_argument(
        "--length", type=whole_number(2, _LONGEST), metavar="N", help="tokens in each sample (default: 64)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a chart")
    parser.set_defaults(handler=_run)


def _run(options: argparse.Namespace) -> int:
    require("torch", "transformers")
    batch_sizes, dtypes, length = _DEFAULTS_IF_SIMULATED if is_simulated() else _DEFAULTS
    batch_sizes = sorted(options.batch_size or batch_sizes)
    model = _MODEL if options.model is None else options.model.strip()
    tasks = options.task or (list(_TASKS) if options.model is None else ["train", "generate"])
    plan = Plan(model, tasks, batch_sizes, options.dtype or dtypes, options.length or length)
    with contextlib.redirect_stdout(sys.stderr):  # a library that prints must not spoil the JSON
        from ..diagnose.bench import runner

        run, was_interrupted = runner.run(plan)
    if options.json:
        print(json.dumps(display.as_json(run), indent=2))
    else:
        display.show(run, Console())
    return 130 if was_interrupted else int(run.has_errors)


def _list_of(read: Callable[[str], Any]) -> Callable[[str], Sequence[Any]]:
    return lambda text: list(dict.fromkeys(map(read, text.replace(",", " ").split() or [text])))


def _one_of(meanings: dict[str, str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in meanings:
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(meanings)}")
        return meanings[text.lower()]

    return read
