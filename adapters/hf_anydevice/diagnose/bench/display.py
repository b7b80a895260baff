"""The benchmark's results, as a chart and as JSON."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .results import Decoding, Measurement, Plan, Verdict, baseline_for, verdicts

_TASK_NAMES = {"train": "Training", "generate": "Generation"}
_BAR_WIDTH = 8


@dataclass(frozen=True)
class Run:
    plan: Plan
    device: str
    device_name: str
    is_simulated: bool
    cpu_threads: int
    versions: dict[str, str]
    measurements: Sequence[Measurement]
    decoding: Decoding | None = None

    @property
    def has_errors(self) -> bool:
        decoders = self.decoding.decoders if self.decoding else ()
        return any(one.error for one in self.measurements) or any(one.error for one in decoders)

    @property
    def verdicts(self) -> list[Verdict]:
        return [] if self.is_simulated else verdicts(self.measurements)

    @property
    def caveat(self) -> str:
        if self.is_simulated:
            shares = ", and nor do the shares of bandwidth" if self.decoding else ""
            return f"The {self.device} device is simulated on the CPU: these times mean nothing{shares}."
        if self.device == "cpu":
            return "No device was found, so only the CPU was measured. `hf-anydevice doctor` may say why."
        return ""


def as_json(run: Run) -> dict[str, Any]:
    return {
        "format": 1,
        "model": run.plan.model if run.plan.needs_model else None,
        "length": run.plan.length,
        "device": run.device,
        "device_name": run.device_name,
        "simulated": run.is_simulated,
        "caveat": run.caveat or None,
        "cpu_threads": run.cpu_threads,
        "versions": run.versions,
        "measurements": [
            {
                **dataclasses.asdict(measurement.case),
                **_figures(measurement),
                "stock": measurement.stock and _figures(measurement.stock),
            }
            for measurement in run.measurements
        ],
        "verdicts": [dataclasses.asdict(verdict) for verdict in run.verdicts],
        "decoding": run.decoding and decoding_as_json(run.decoding),
    }


def decoding_as_json(decoding: Decoding) -> dict[str, Any]:
    return {
        "model": decoding.model,
        "bandwidth": decoding.bandwidth,
        "decoders": [
            dataclasses.asdict(decoder) | {"share_of_bandwidth": decoding.share_of_bandwidth(decoder)}
            for decoder in decoding.decoders
        ],
    }


def _figures(measurement: Measurement) -> dict[str, Any]:
    return {
        "seconds": measurement.seconds,
        "median_seconds": measurement.median if measurement.seconds else None,
        "spread": measurement.spread if measurement.seconds else None,
        "tokens_per_second": measurement.tokens_per_second if measurement.seconds else None,
        "peak_bytes": measurement.peak_bytes,
        "limit": measurement.limit or None,
        "error": measurement.error or None,
    }


def show(run: Run, console: Console) -> None:
    against = "" if run.device == "cpu" else f"{run.device_name} against "
    if run.measurements:
        heading = f"{run.plan.model}, {run.plan.length} tokens: {against}CPU (threads: {run.cpu_threads})"
        console.print(Text(heading))
    for task, group in itertools.groupby(run.measurements, key=lambda measurement: measurement.case.task):
        measurements = list(group)
        console.print(Text(f"\n{_TASK_NAMES[task]}", "bold"))
        console.print(_chart(measurements, "#" if console.options.ascii_only else "█"))
        for sentence in dict.fromkeys(map(_why_no_times, measurements)):
            if sentence:
                console.print(Text(sentence, "yellow"))
        for verdict in run.verdicts:
            if verdict.task == task:
                console.print(Text(_sentence(verdict, run.device)))
    if run.decoding:
        _show_decoding(run.decoding, run.device_name, console)
    if run.caveat:
        console.print(Text(f"\n{run.caveat}", "bold yellow"))


def _show_decoding(decoding: Decoding, device_name: str, console: Console) -> None:
    console.print(Text(f"\nDecoding on {device_name}: {decoding.model}, with random weights", "bold"))
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for heading in ("Weights", "MiB", "Tokens/s", "Of bandwidth", "Kernels"):
        table.add_column(heading, justify="left" if heading in ("Weights", "Kernels") else "right")
    for decoder in decoding.decoders:
        if decoder.tokens_per_second is None:
            table.add_row(decoder.weights, "-", "-", "-", Text(decoder.limit or decoder.error, "yellow"))
            continue
        share = decoding.share_of_bandwidth(decoder)
        figures = f"{decoder.weight_bytes / 2**20:,.0f}", f"{decoder.tokens_per_second:,.1f}"
        table.add_row(decoder.weights, *figures, "-" if share is None else f"{share:.0%}", decoder.rung)
    console.print(table)
    if decoding.bandwidth:
        console.print(Text(f"A copy within the device's memory moves {decoding.bandwidth / 1e9:,.0f} GB/s."))


def _chart(measurements: Sequence[Measurement], block: str) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for heading in ("Batch", "Where", "ms/step", "Stock", "Spread", "Peak MiB", "Tokens/s", "", "vs CPU"):
        table.add_column(heading, justify="left" if heading in ("Where", "") else "right", no_wrap=True)
    fastest = max((each.tokens_per_second for each in measurements if each.seconds), default=1)
    for measurement in measurements:
        case = measurement.case
        labels = str(case.batch_size), f"{case.device} {case.dtype}"
        if not measurement.seconds:
            table.add_row(*labels, "-")
            continue
        baseline = None if case.device == "cpu" else baseline_for(measurement, measurements)
        length = max(1, round(_BAR_WIDTH * measurement.tokens_per_second / fastest))
        table.add_row(
            *labels,
            _milliseconds(measurement),
            _milliseconds(measurement.stock) if measurement.stock else "",
            f"{measurement.spread:.0%}",
            f"{(measurement.peak_bytes or 0) / 2**20:,.0f}",
            f"{measurement.tokens_per_second:,.0f}",
            Text(block * length, "dim" if case.device == "cpu" else "cyan"),
            f"{baseline.median / measurement.median:.2f}x" if baseline else "",
        )
    return table


def _milliseconds(measurement: Measurement) -> str:
    return f"{measurement.median * 1000:,.1f}" if measurement.seconds else "fails"


def _why_no_times(measurement: Measurement) -> str:
    case, reason = measurement.case, measurement.limit or measurement.error
    if not reason and (stock := measurement.stock) and not stock.seconds:
        reason = f"without the fixes, {stock.limit or stock.error}"
    return reason and f"{case.device} {case.dtype}, batch size {case.batch_size}: {reason}"


def _sentence(verdict: Verdict, device: str) -> str:
    figure = f"{verdict.speedup:.2f} times the CPU's speed at {verdict.batch_size}"
    if verdict.wins_from is None:
        return f"{device} {verdict.dtype} does not win at the largest batch size ({figure})."
    return f"{device} {verdict.dtype} wins from batch size {verdict.wins_from} ({figure})."
