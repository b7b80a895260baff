"""What the redirect and the profiler add to a call, and to a distilgpt2 training step.

Both sides run in one process, in turns. Exits 1 when a goal is missed. Without such a device at hand, set
HF_ANYDEVICE_SIMULATE=mps: the added host time is then real, and the steps' own times are the CPU's.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig, AutoModelForCausalLM

from hf_anydevice import backends
from hf_anydevice.cuda_compat import redirect
from hf_anydevice.diagnose.profiler._session import Session

MODEL = "distilbert/distilgpt2"
MAX_ADDED_NS = 250
MAX_STEP_RATIOS = {"redirected": 1.01, "profiled": 1.3}
CALLS_IN_A_ROUND = 50
# As a CUDA script writes it, and ported by hand. {} is the device type.
CALLS = (
    ('x.to("cuda")', 'x.to("{}")'),
    ("x.to(cuda)", "x.to(device)"),
    ('host.to("cuda:0", non_blocking=True)', 'host.to("{}:0", non_blocking=True)'),
    ("x.to(dtype=torch.float32)", "x.to(dtype=torch.float32)"),
    ("x.cuda()", 'x.to("{}")'),
    ('torch.empty(1, device="cuda")', 'torch.empty(1, device="{}")'),
    ("torch.empty(1, device=cuda)", "torch.empty(1, device=device)"),
    ("torch.empty(1, dtype=torch.int8, device=cuda)", "torch.empty(1, dtype=torch.int8, device=device)"),
    ("torch.empty_like(x)", "torch.empty_like(x)"),
    ("x.is_cuda", "x.is_{}"),
    ("torch.cuda.is_available()", "torch.{}.is_available()"),
    ("torch.cuda.synchronize()", "torch.{}.synchronize()"),
)
# Shown without a goal: the rest of torch.cuda, which no inner loop calls; a Python wrapper that does
# nothing, which shows how fast this machine is; and the noise of the method.
OTHER_CALLS = (
    ("torch.cuda.empty_cache()", "torch.{}.empty_cache()"),
    ("bare_wrapper(1, device=device)", "empty(1, device=device)"),
    ("x + x", "x + x"),
)
# The goal for these is nothing at all, which a clock cannot show. That they are the same objects can be.
OPERATORS = (
    "torch.add",
    "torch.matmul",
    "torch.Tensor.__add__",
    "torch.Tensor.view",
    "torch.Tensor.__getitem__",
)

Row = tuple[str, str, str, bool | None]


@contextlib.contextmanager
def redirected() -> Iterator[None]:
    redirect.start(backends.current())
    try:
        yield
    finally:
        redirect.stop()


@contextlib.contextmanager
def profiled() -> Iterator[None]:
    with redirected():
        session = Session()
        session.start()
        try:
            yield
        finally:
            session.stop()


def calls(device: torch.device, rounds: int) -> Iterator[Row]:
    names = {"__name__": "script", "torch": torch, "device": device, "cuda": torch.device("cuda")}
    names.update(host=torch.ones(1), x=torch.ones(1, device=device))
    empty = names["empty"] = torch.empty
    names["bare_wrapper"] = lambda *arguments, **options: empty(*arguments, **options)
    pairs = [(cuda, ported.format(device.type)) for cuda, ported in CALLS + OTHER_CALLS]

    def nanoseconds(statement: str) -> float:
        times = timeit.repeat(statement, globals=names, number=CALLS_IN_A_ROUND, repeat=25)
        return min(times) / CALLS_IN_A_ROUND * 1e9

    direct, through = [], []
    for _ in range(rounds):
        direct.append([nanoseconds(ported) for _, ported in pairs])
        with redirected():
            through.append([nanoseconds(cuda) for cuda, _ in pairs])
    for at, (statement, _) in enumerate(pairs):
        base = min(times[at] for times in direct)
        added = min(times[at] for times in through) - base
        goal = (f"{MAX_ADDED_NS} ns", added <= MAX_ADDED_NS) if at < len(CALLS) else ("", None)
        yield statement, f"{added:+.0f} ns on {base:,.0f}", *goal

    before = [eval(name, names) for name in OPERATORS]
    with redirected():
        are_untouched = before == [eval(name, names) for name in OPERATORS]
        are_untouched &= not torch.overrides.has_torch_function((names["x"],))
    yield (
        "operators without a device",
        "untouched" if are_untouched else "wrapped",
        "untouched",
        are_untouched,
    )


def steps(
    model: Any, device: torch.device, rounds: int, clock: Callable[[], float]
) -> dict[str, list[float]]:
    model.to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    batch = torch.randint(model.config.vocab_size, (1, 64))

    def step(name: str) -> float:
        started = clock()
        ids = batch.to(name)
        optimizer.zero_grad()
        model(ids, attention_mask=torch.ones_like(ids, device=name), labels=ids).loss.backward()
        optimizer.step()
        getattr(torch, name).synchronize()
        return clock() - started

    sides = [
        ("ported", contextlib.nullcontext, device.type),
        ("redirected", redirected, "cuda"),
        ("profiled", profiled, "cuda"),
    ]
    step(device.type)
    times: dict[str, list[float]] = {side: [] for side, _, _ in sides}
    for turn in range(rounds):
        for side, context, name in sides[turn % 3 :] + sides[: turn % 3]:
            with context():
                times[side].append(min(step(name), step(name)))
    return times


def step_rows(title: str, times: dict[str, list[float]], has_goals: bool) -> Iterator[Row]:
    for side, goal in MAX_STEP_RATIOS.items():
        ratios = [ours / base for ours, base in zip(times[side], times["ported"], strict=True)]
        low, ratio, high = statistics.quantiles(ratios, n=4)
        figure = f"{ratio:.3f}x {min(times['ported']) * 1e3:.0f} ms (quartiles {low:.3f}, {high:.3f})"
        yield (
            f"{title}, {side}",
            figure,
            f"{goal}x" if has_goals else "",
            ratio <= goal if has_goals else None,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="turns that each side gets (default: 21)")
    parser.add_argument("--calls-only", action="store_true", help="leave out the training steps")
    options = parser.parse_args()
    backend = backends.current()
    if backend is None or backend.poses_as_cuda:
        parser.error("this machine has no device to redirect to. Set HF_ANYDEVICE_SIMULATE=mps.")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    device = torch.device(backend.device_type)
    is_simulated = bool(os.environ.get("HF_ANYDEVICE_SIMULATE"))

    rows = list(calls(device, options.rounds))
    if not options.calls_only:
        clock = time.process_time if is_simulated else time.perf_counter
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        rows += step_rows("distilgpt2 step", steps(model, device, options.rounds, clock), has_goals=True)
        # The same calls with almost no arithmetic behind them: the worst case, as on a very fast device.
        hollow = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, n_embd=12, vocab_size=64))
        rows += step_rows("the same, 12 wide", steps(hollow, device, options.rounds, clock), has_goals=False)

    table = Table(
        "Case", "Measured", "Goal", "", title=f"{'simulated ' * is_simulated}{backend.name}", box=None
    )
    for case, figure, goal, is_met in rows:
        table.add_row(case, figure, goal, {True: "met", False: "MISSED", None: ""}[is_met])
    Console(width=110).print(table)
    return int(any(row[3] is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
