"""Decides which of the counts are worth the user's time, and what to do about each."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from .._sites import Site
from ._tallies import MAX_SHAPES, Place, Tallies, Tally

STEADY_STEPS = 10
BURST = 50
# Libraries wait for the device a few times in each step, and the user can do nothing about that.
LIBRARY_CALLS_PER_STEP = 5
MANY_SHAPES = 12
# One call to a GPU costs about as much as a CPU needs for this many multiply-adds, or these elements.
SMALL_PRODUCT = 500_000
SMALL_RESULT = 20_000
MANY_CALLS = 200
FULL_MEMORY = 0.9
DATA_SHARE = 0.3

# Findings of one rank are sorted by their time. A cause that cannot be timed has a rank of its own.
_RANKS = {"memory": 0, "model-on-cpu": 1, "quadratic-attention": 3, "changing-shapes": 4, "small-work": 5}
_TIMED_RANK = 2

_KEEP_ON_DEVICE = "Keep the value on the device (`total += loss.detach()`), and read it once in many steps."
_FIXED_SIZE = "Keep the size fixed: use `torch.where(mask, x, 0)` or `masked_fill` in place of selecting."
_NO_LOSS_FILTER = "Pass logging_nan_inf_filter=False to TrainingArguments. A NaN loss then shows in the log."
_SYNCS = {
    "loss filter": ("Trainer's test of the loss for NaN", _NO_LOSS_FILTER),
    "__bool__": ("a tensor used as a condition", "Use `torch.where`, or test once in many steps."),
    **dict.fromkeys(("__format__", "__repr__"), ("printing a tensor", "Print once in many steps.")),
    **dict.fromkeys(("__float__", "__index__", "__int__"), ("a tensor used as a number", _KEEP_ON_DEVICE)),
    "mask": ("indexing with a mask", _FIXED_SIZE),
    **{name: (f"{name}()", _FIXED_SIZE) for name in ("argwhere", "masked_select", "nonzero", "where")},
    "repeat_interleave": ("repeat_interleave()", "Give it `output_size`."),
    "synchronize": ("synchronize()", "Remove it, or call it only around what you time."),
    "empty_cache": ("empty_cache()", "Remove it from the loop, or each step has to allocate again."),
}
_COPIES = {
    "download": ("Data was copied from", "Do this work on the device, or `torch.cat` there and copy once."),
    "same upload": ("An unchanged tensor was sent to", "Move it once, before the loop, and keep it there."),
    "tiny upload": ("Single numbers were sent to", "Build one tensor of them, and move that."),
}
_USE_FLASH = (
    'Load the model with attn_implementation="flash_attention_2", or call flash_attn.flash_attn_func: '
    "hf-anydevice runs both in linear memory."
)


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    line: int
    count: int
    # Spent inside the calls. None where the host cannot time the cause.
    seconds: float | None
    summary: str
    remedy: str


def find(tallies: Tallies) -> list[Finding]:
    """The most important finding comes first."""
    judges = (_memory, _cpu_model, _data, _fallbacks, _syncs, _copies, _attention, _shapes, _small_work)
    findings = [finding for judge in judges for finding in judge(tallies)]
    return sorted(findings, key=lambda f: (_RANKS.get(f.kind, _TIMED_RANK), -(f.seconds or 0), -f.count))


def _finding(kind: str, site: Site, count: int, seconds: float | None, summary: str, remedy: str) -> Finding:
    return Finding(kind, site.file, site.line, count, seconds, summary, remedy)


def _repeats(place: Place, tally: Tally, bursts_only: bool = False) -> bool:
    is_steady = tally.steady_steps >= STEADY_STEPS
    if place.site.inside.startswith("hf_anydevice"):
        return False  # part of a fallback, which has its own finding, or of a fix that the user cannot change
    if place.site.inside and place.what != "loss filter":  # the user can switch that filter off
        is_frequent = tally.count >= LIBRARY_CALLS_PER_STEP * (tally.steady_steps + 1)
        return is_steady and is_frequent and not bursts_only
    return tally.longest_burst >= BURST or (is_steady and not bursts_only)


def _inside(site: Site) -> str:
    return f" inside {site.inside}" if site.inside else ""


def _syncs(tallies: Tallies) -> Iterator[Finding]:
    for place, tally in tallies.about("sync"):
        if _repeats(place, tally):
            what, remedy = _SYNCS.get(place.what, (f"{place.what}()", _KEEP_ON_DEVICE))
            if place.site.inside and place.what != "loss filter":
                remedy = "Look for an option of that library that avoids it, or make each step larger."
            summary = f"The host waited for the device {_times(tally.count)}, at {what}{_inside(place.site)}."
            yield _finding("host-sync", place.site, tally.count, tally.seconds, summary, remedy)


def _copies(tallies: Tallies) -> Iterator[Finding]:
    for topic, (what, remedy) in _COPIES.items():
        for place, tally in tallies.about(topic):
            if _repeats(place, tally, bursts_only=topic == "tiny upload"):
                summary = (
                    f"{what} the device {_times(tally.count)}{_inside(place.site)}, "
                    f"{_size(tally.total)} in all."
                )
                yield _finding("copies", place.site, tally.count, tally.seconds, summary, remedy)


def _fallbacks(tallies: Tallies) -> Iterator[Finding]:
    for place, tally in tallies.about("fallback"):
        summary = f"{place.what} ran on the CPU {_times(tally.count)}, with a copy each way."
        remedy = "Use another operator, call it less often, or try a newer torch: each adds kernels."
        yield _finding("cpu-fallback", place.site, tally.count, tally.seconds, summary, remedy)


def _shapes(tallies: Tallies) -> Iterator[Finding]:
    for place, tally in tallies.about("shape"):
        if (count := len(tally.shapes)) >= MANY_SHAPES:
            summary = (
                f"The input had {'at least ' * (count == MAX_SHAPES)}{count:,} shapes "
                f"in {tally.count:,} steps, from {min(tally.shapes)} to {max(tally.shapes)}. "
                "The device prepares kernels for each."
            )
            remedy = (
                "Pad to a few lengths (`pad_to_multiple_of=64` for the collator or the tokenizer), and keep "
                "the batch size fixed. Dropout then draws other numbers."
            )
            yield _finding("changing-shapes", place.site, count, None, summary, remedy)


def _attention(tallies: Tallies) -> Iterator[Finding]:
    for place, tally in tallies.about("attention"):
        summary = f"Attention built its whole score matrix {_times(tally.count)}, up to {max(tally.shapes)}."
        remedy = "Pass need_weights=False." if place.what == "weights" else _USE_FLASH
        yield _finding("quadratic-attention", place.site, tally.count, None, summary, remedy)


def _small_work(tallies: Tallies) -> Iterator[Finding]:
    samples = tallies.about("work")
    if tallies.device_calls < MANY_CALLS or not samples:
        return
    elements = tallies.device_elements / tallies.device_calls
    if elements < SMALL_RESULT and tallies.device_multiply_adds <= SMALL_PRODUCT * tallies.device_products:
        busiest, _ = max(samples, key=lambda pair: pair[1].count)
        summary = (
            f"{tallies.device_calls:,} calls made {math.ceil(elements):,} elements each on average: "
            "starting one costs more than its arithmetic."
        )
        remedy = (
            "Use larger batches, or stay on the CPU. `hf-anydevice bench` shows from where the device wins."
        )
        yield _finding("small-work", busiest.site, tallies.device_calls, None, summary, remedy)


def _cpu_model(tallies: Tallies) -> Iterator[Finding]:
    places = tallies.about("cpu model")
    work = sum(tally.total for _, tally in places)
    # A small head on the CPU, or one pass to check a result, is not a model left behind.
    if work >= 0.25 * tallies.device_multiply_adds and (sum(t.count for _, t in places) >= 5 or work >= 1e9):
        place = max(places, key=lambda pair: pair[1].total)[0]
        count, seconds = sum(t.count for _, t in places), sum(t.seconds for _, t in places)
        share = work / max(1, work + tallies.device_multiply_adds)
        summary = f"Layers ran on the CPU {_times(count)}: {share:.0%} of the arithmetic."
        remedy = 'Move the model and its inputs with `.to("cuda")`, or load it with device_map="cuda".'
        yield _finding("model-on-cpu", place.site, count, seconds, summary, remedy)


def _data(tallies: Tallies) -> Iterator[Finding]:
    for place, tally in tallies.about("data"):
        share = tally.seconds / tally.total if tally.total else 0
        if tally.count >= 3 and tally.seconds >= 0.2 and share >= DATA_SHARE:
            summary = f"The loop waited for {tally.count:,} batches, {share:.0%} of its time."
            remedy = (
                "Give the DataLoader workers (`num_workers=4`), or prepare the data ahead."
                if place.what == "0"
                else f"Raise `num_workers` above {place.what}, or prepare the data ahead."
            )
            yield _finding("data-wait", place.site, tally.count, tally.seconds, summary, remedy)


def _memory(tallies: Tallies) -> Iterator[Finding]:
    remedy = "Use smaller batches with gradient accumulation, gradient checkpointing, or 16-bit weights."
    failures = tallies.about("out of memory")
    for place, tally in failures:
        summary = f"The device ran out of memory {_times(tally.count)}."
        yield _finding("memory", place.site, tally.count, None, summary, remedy)
    peak, total = tallies.peak_bytes, tallies.total_bytes
    if not failures and tallies.peak_site is not None and total and peak >= FULL_MEMORY * total:
        summary = (
            f"Memory reached {_size(peak)} of {_size(total)}, where a device slows down, swaps or fails."
        )
        yield _finding("memory", tallies.peak_site, 1, None, summary, remedy)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _size(size: float) -> str:
    power = min(3, int(math.log2(max(size, 1)) / 10))
    return f"{size / 1024**power:,.{min(power, 1)}f} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"
