"""The benchmark's plan, its measurements, and the verdict on whether the device beats the CPU."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Plan:
    model: str
    tasks: Sequence[str]
    batch_sizes: Sequence[int]
    dtypes: Sequence[str]
    # Tokens in each sample. Generation is given one half, and writes the other.
    length: int

    @property
    def needs_model(self) -> bool:
        """The task "packed" builds its own."""
        return set(self.tasks) != {"packed"}


@dataclass(frozen=True)
class Case:
    task: str
    device: str
    dtype: str
    batch_size: int


@dataclass(frozen=True)
class Measurement:
    case: Case
    # How many tokens one step trains on or generates.
    tokens: int = 0
    seconds: tuple[float, ...] = ()
    peak_bytes: int | None = None
    # Why there are no times: a limit of the device, or else an error.
    limit: str = ""
    error: str = ""
    # The same case with the fixes off, where there are any.
    stock: Measurement | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def quartiles(self) -> tuple[float, float]:
        lower, _, upper = statistics.quantiles(self.seconds, method="inclusive")
        return lower, upper

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        lower, upper = self.quartiles
        return (upper - lower) / 2 / self.median

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.median


@dataclass(frozen=True)
class Decoder:
    """One model's speed at one token after another."""

    weights: str
    weight_bytes: int = 0
    tokens_per_second: float | None = None
    # What multiplies by packed weights.
    rung: str = ""
    limit: str = ""
    error: str = ""


@dataclass(frozen=True)
class Decoding:
    model: str
    # Measured by copying, in bytes a second.
    bandwidth: float | None
    decoders: tuple[Decoder, ...]

    def share_of_bandwidth(self, decoder: Decoder) -> float | None:
        """A token reads every weight once."""
        if self.bandwidth is None or decoder.tokens_per_second is None:
            return None
        return decoder.weight_bytes * decoder.tokens_per_second / self.bandwidth


@dataclass(frozen=True)
class Verdict:
    task: str
    dtype: str
    # The device is faster at this batch size, and at each larger one that both could run.
    wins_from: int | None
    # The largest of those batch sizes, and the CPU's time over the device's there.
    batch_size: int
    speedup: float


def baseline_for(measurement: Measurement, measurements: Sequence[Measurement]) -> Measurement | None:
    """The CPU's times for the same work."""
    wanted = Case(measurement.case.task, "cpu", "float32", measurement.case.batch_size)
    return next((other for other in measurements if other.case == wanted and other.seconds), None)


def verdicts(measurements: Sequence[Measurement]) -> list[Verdict]:
    found: dict[tuple[str, str], Verdict] = {}
    for measurement in sorted(measurements, key=lambda measurement: measurement.case.batch_size):
        case, baseline = measurement.case, baseline_for(measurement, measurements)
        if case.device == "cpu" or not measurement.seconds or baseline is None:
            continue
        earlier = found.get((case.task, case.dtype))
        # A lead counts only if it is larger than the spread of the times.
        wins = measurement.quartiles[1] < baseline.quartiles[0]
        wins_from = ((earlier and earlier.wins_from) or case.batch_size) if wins else None
        speedup = baseline.median / measurement.median
        found[case.task, case.dtype] = Verdict(case.task, case.dtype, wins_from, case.batch_size, speedup)
    return list(found.values())
