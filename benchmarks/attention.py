"""Attention's speed and memory against torch's SDPA: forward plus backward, 8 heads of 64, float32.

Every figure but the count of calls is a ratio within one run. Exits 1 when a goal is missed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from rich.console import Console
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from anydevice_conformance.suites.harmless._meter import Meter as CostMeter
from hf_anydevice.attention import flash_attn_func, flash_attn_varlen_func, force_kernel

TOKENS, HEADS, HEAD_DIM = 4096, 8, 64
WINDOW, SAMPLE = 512, 256
FEWEST_ROUNDS = 3

Step = Callable[[], object]
Pattern = Literal["causal", "window", "packed"]


class Figure(NamedTuple):
    case: str
    measure: str
    ratio: float | None  # None where the device cannot tell
    goal: float
    at_most: bool = False
    detail: str = ""

    @property
    def missed(self) -> bool:
        return self.ratio is not None and (self.ratio > self.goal if self.at_most else self.ratio < self.goal)


def training_step(attend: Callable[..., Tensor], shape: tuple[int, ...], device: torch.device) -> Step:
    inputs = [torch.randn(shape).to(device).requires_grad_() for _ in "qkv"]
    upstream = torch.randn(shape).to(device)
    return lambda: torch.autograd.grad(attend(*inputs), inputs, upstream)


def ours(pattern: Pattern, tokens: int, device: torch.device, tiled: bool = False) -> Step:
    shape: tuple[int, ...] = (1, tokens, HEADS, HEAD_DIM)
    attend = partial(
        flash_attn_func, causal=True, window_size=(WINDOW - 1 if pattern == "window" else -1, -1)
    )
    if pattern == "packed":
        bounds = torch.arange(0, tokens + 1, SAMPLE, dtype=torch.int32).to(device)
        shape = shape[1:]
        attend = partial(
            flash_attn_varlen_func, cu_seqlens_q=bounds, cu_seqlens_k=bounds, max_seqlen_q=SAMPLE,
            max_seqlen_k=SAMPLE, causal=True,
        )  # fmt: skip
    return training_step(force_kernel("tiled")(attend) if tiled else attend, shape, device)


def sdpa(pattern: Pattern, tokens: int, device: torch.device, math: bool = False) -> Step:
    """SDPA in its own layout, with any mask built beforehand."""
    query, key = torch.arange(tokens)[:, None], torch.arange(tokens)
    mask = None
    if pattern != "causal":
        near = query - key < WINDOW if pattern == "window" else query // SAMPLE == key // SAMPLE
        mask = (near & (key <= query)).to(device)
    attend = partial(scaled_dot_product_attention, attn_mask=mask, is_causal=mask is None)
    step = training_step(attend, (1, HEADS, tokens, HEAD_DIM), device)
    return sdpa_kernel(SDPBackend.MATH)(step) if math else step


class Meter:
    def __init__(self, device: torch.device, seconds: float) -> None:
        self.device, self.seconds = device, seconds

    def times(self, *steps: Step) -> list[list[float]]:
        """Each step's seconds, round by round. They take turns, so that noise falls on all alike."""
        for step in steps:
            self._time(step)
        samples: list[list[float]] = [[] for _ in steps]
        turns = list(zip(steps, samples, strict=True))
        deadline = time.perf_counter() + self.seconds
        while len(samples[0]) < FEWEST_ROUNDS or time.perf_counter() < deadline:
            for step, seconds in turns:
                seconds.append(self._time(step))
            turns.reverse()
        return samples

    def time_of(self, step: Step) -> float:
        return min(self._time(step) for _ in range(2))

    def peak_bytes(self, step: Step) -> int | None:
        """The most that the step holds at once, beyond its inputs."""
        if self.device.type == "cpu":
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                step()
            events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
            events.sort(key=lambda event: event.start_ns())
            return max(accumulate(event.nbytes() for event in events))
        for module in (getattr(torch, self.device.type), getattr(torch, "accelerator", None)):
            if module is not None and hasattr(module, "reset_peak_memory_stats"):
                try:
                    module.reset_peak_memory_stats(self.device)
                except (RuntimeError, AttributeError):
                    continue
                before = module.memory_allocated(self.device)
                step()
                return module.max_memory_allocated(self.device) - before
        return None

    def _time(self, step: Step) -> float:
        # On the CPU, the process's own time leaves out whatever else the machine is doing.
        clock = time.process_time if self.device.type == "cpu" else time.perf_counter
        start = clock()
        step()
        if self.device.type != "cpu":
            torch.ones(1, device=self.device).cpu()  # waits for the queue, on any backend
        return clock() - start


def time_ratio(
    case: str, measure: str, over: list[float], under: list[float], goal: float, at_most: bool = False
) -> Figure:
    ratio = statistics.median(a / b for a, b in zip(over, under, strict=True))
    detail = f"{statistics.median(over) * 1e3:.1f} / {statistics.median(under) * 1e3:.1f} ms"
    return Figure(case, measure, ratio, goal, at_most, detail)


def memory_ratio(case: str, measure: str, over: int | None, under: int | None, goal: float) -> Figure:
    if not over or not under:
        return Figure(case, measure, None, goal, at_most=True)
    return Figure(case, measure, over / under, goal, True, f"{over / 2**20:.0f} / {under / 2**20:.0f} MiB")


def against_math(meter: Meter) -> Iterator[Figure]:
    tiled = ours("causal", TOKENS, meter.device, tiled=True)
    math = sdpa("causal", TOKENS, meter.device, math=True)
    yield time_ratio("tiled, causal", "speed against math SDPA", *meter.times(math, tiled), 3.5)
    yield memory_ratio(
        "tiled, causal", "memory against math SDPA", *map(meter.peak_bytes, (tiled, math)), 0.1
    )


def against_default(meter: Meter) -> Iterator[Figure]:
    default, tiled = sdpa("causal", TOKENS, meter.device), ours("causal", TOKENS, meter.device, tiled=True)
    yield time_ratio("tiled, causal", "speed against default SDPA", *meter.times(default, tiled), 0.87)


def automatic(meter: Meter) -> Iterator[Figure]:
    for tokens in (TOKENS, 128):
        # Math SDPA can win only on short inputs.
        rivals = [sdpa("causal", tokens, meter.device, math) for math in {False, tokens < TOKENS}]
        fastest = min(rivals, key=meter.time_of)
        times = meter.times(fastest, ours("causal", tokens, meter.device))
        yield time_ratio(f"automatic, causal, {tokens}", "speed against the fastest SDPA", *times, 0.97)


def against_a_mask(pattern: Pattern, goal: float, meter: Meter) -> Iterator[Figure]:
    steps = [ours(pattern, TOKENS, meter.device, tiled) for tiled in (False, True)]
    masked, *times = meter.times(sdpa(pattern, TOKENS, meter.device), *steps)
    for kernel, seconds in zip(("automatic", "tiled"), times, strict=True):
        yield time_ratio(f"{kernel}, {pattern}", "speed against SDPA with a mask", masked, seconds, goal)


def tenfold_time(meter: Meter) -> Iterator[Figure]:
    for pattern in ("window", "packed"):
        long, short = (ours(pattern, tokens, meter.device) for tokens in (10 * TOKENS, TOKENS))
        yield time_ratio(
            f"automatic, {pattern}", "time at ten times the length", *meter.times(long, short), 11, True
        )


def tenfold_memory(meter: Meter) -> Iterator[Figure]:
    # Causal time is quadratic, so that case starts shorter.
    starts: dict[Pattern, int] = {"causal": TOKENS // 4, "window": TOKENS, "packed": TOKENS}
    for pattern, tokens in starts.items():
        peaks = [meter.peak_bytes(ours(pattern, n, meter.device, tiled=True)) for n in (10 * tokens, tokens)]
        yield memory_ratio(f"tiled, {pattern}, {tokens}", "memory at ten times the length", *peaks, 11)


def operator_calls(meter: Meter) -> Iterator[Figure]:
    figure = Figure("tiled, causal", "operator calls on a device", None, 150, at_most=True)
    if meter.device.type != "cpu":  # whose tiles are small on purpose, to stay in its cache
        step = ours("causal", TOKENS, meter.device, tiled=True)
        step()  # the first call also probes the device
        with CostMeter(meter.device) as counted:
            step()
        calls = counted.costs.operators
        commonest = ", ".join(f"{count} {name}" for name, count in calls.most_common(3))
        figure = figure._replace(ratio=calls.total(), detail=commonest)
    yield figure


GROUPS: dict[str, Callable[[Meter], Iterator[Figure]]] = {
    "math": against_math,
    "fused": against_default,
    "automatic": automatic,
    "window": partial(against_a_mask, "window", 6),
    "packed": partial(against_a_mask, "packed", 14),
    "tenfold-time": tenfold_time,
    "tenfold-memory": tenfold_memory,
    "calls": operator_calls,
}


def describe(figure: Figure) -> str:
    subject = f"{figure.case:<25}{figure.measure:<33}"
    if figure.ratio is None:
        return f"{subject}not measured"
    goal = f"{'<=' if figure.at_most else '>='} {figure.goal}"
    verdict = "[red]missed[/]" if figure.missed else "[green]met   [/]"
    return f"{subject}{figure.ratio:<#8.3g}{goal:<9}{verdict}  {figure.detail}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="such as mps, cuda or mlu (default: cpu)")
    parser.add_argument("--only", action="append", choices=GROUPS, help="run this group; may be repeated")
    parser.add_argument("--seconds", type=float, default=20, help="to spend on a comparison (default: 20)")
    arguments = parser.parse_args()
    try:
        device = torch.empty(0, device=arguments.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"cannot use --device {arguments.device}: {str(error).splitlines()[0]}")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    console = Console(width=None if sys.stdout.isatty() else 120)
    if os.environ.get("HF_ANYDEVICE_SIMULATE"):
        console.print("HF_ANYDEVICE_SIMULATE is set: times on a simulated device mean nothing.")
    meter = Meter(device, arguments.seconds)
    console.print(f"{device}, torch {torch.__version__}, one thread, {TOKENS} tokens")
    figures = []
    for name in arguments.only or GROUPS:
        for figure in GROUPS[name](meter):
            console.print(describe(figure), highlight=False)  # at once: a whole run takes minutes
            figures.append(figure)
    return int(any(figure.missed for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
