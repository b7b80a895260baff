"""What the watcher has counted. Its size depends on the script's lines, never on the length of the run."""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple

from .._sites import Site

# A call that comes back within this many steps is part of the loop; one that comes later is logging.
NEAR_STEPS = 2
MAX_PLACES = 10_000
MAX_SHAPES = 1_000


class Place(NamedTuple):
    topic: str
    site: Site
    what: str


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0
    seconds: float = 0.0
    # Bytes, multiply-adds or seconds, according to the topic.
    total: float = 0
    largest: float = 0
    # Steps in which it came back soon after the last time.
    steady_steps: int = 0
    # The longest series within one step, on one shape, with work for the device in between.
    longest_burst: int = 0
    shapes: set[tuple[int, ...]] = dataclasses.field(default_factory=set)

    _burst: int = 0
    _last_step: int = -NEAR_STEPS - 1
    _last_call: int = -1
    _last_shape: object = None

    def add(self, step: int, device_call: int, seconds: float, amount: float, shape: object) -> None:
        self.count += 1
        self.seconds += seconds
        self.total += amount
        self.largest = max(self.largest, amount)
        self.steady_steps += 0 < step - self._last_step <= NEAR_STEPS
        goes_on = step == self._last_step and shape == self._last_shape and device_call > self._last_call
        self._burst = self._burst + 1 if goes_on else 1
        self.longest_burst = max(self.longest_burst, self._burst)
        self._last_step, self._last_call, self._last_shape = step, device_call, shape


@dataclasses.dataclass
class Tallies:
    places: collections.defaultdict[Place, Tally] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Tally)
    )
    steps: int = 0
    # Calls whose result lies on the device, and the elements in those results.
    device_calls: int = 0
    device_elements: int = 0
    # Matrix products and convolutions on the device, and their multiply-adds.
    device_products: int = 0
    device_multiply_adds: int = 0
    # The most memory seen in use, where that was, and the device's size.
    peak_bytes: int = 0
    peak_site: Site | None = None
    total_bytes: int | None = None

    def add(self, place: Place, seconds: float = 0.0, amount: float = 0, shape: object = None) -> Tally:
        # Generated code can have lines without end.
        tally = self.places[place] if place in self.places or len(self.places) < MAX_PLACES else Tally()
        tally.add(self.steps, self.device_calls, seconds, amount, shape)
        return tally

    def about(self, topic: str) -> list[tuple[Place, Tally]]:
        return [(place, tally) for place, tally in list(self.places.items()) if place.topic == topic]
