"""Sees every torch call that Python makes on this thread, and passes those that matter to the recorder."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ..._messages import warn_once
from ._recorder import Call, Recorder
from ._trace import Trace

# Finding the user's line is slow, so for calls that are only counted it is done once in this many. The
# number is a prime, so that it does not keep in step with a loop.
_SAMPLE_PERIOD = 97
_FALLS_BACK = re.compile(r"The operator '(?:aten::)?([^']+)' is not currently supported on the")


class Watcher(TorchFunctionMode):
    """`torch.profiler` is not used, because it keeps every event and the script may need it for itself."""

    def __init__(self, recorder: Recorder, trace: Trace | None) -> None:
        super().__init__()
        self.is_on = True
        self._recorder = recorder
        self._handlers = recorder.handlers()
        self._tallies = recorder.tallies
        self._trace = trace
        self._next_sample = 0
        self._listener = _FallbackListener()
        self._filter: Any = ("default", self._listener, Warning, None, 0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or not self.is_on or (name := getattr(func, "__name__", "")) == "__get__":
            return func(*args, **kwargs)

        filters: Any = warnings.filters
        filters.insert(0, self._filter)
        started = perf_counter()
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            self._recorder.failed(error)
            raise
        finally:
            seconds = perf_counter() - started
            if self._filter in filters:
                filters.remove(self._filter)

        try:
            if self._trace is not None:
                self._trace.span(name, started, seconds)
            if (operator := self._listener.operator) is not None:
                self._listener.operator = None
                self._handlers[name] = self._recorder.falling_back(operator, self._handlers.get(name))
            if handler := self._handlers.get(name):
                handler(Call(name, args, kwargs, result, seconds))
            if type(result) is Tensor and not (result.is_cpu or result.is_meta or name in _MOVES):
                tallies = self._tallies
                tallies.device_calls += 1
                tallies.device_elements += (elements := result.numel())
                if tallies.device_calls >= self._next_sample:
                    self._next_sample = tallies.device_calls + _SAMPLE_PERIOD
                    self._recorder.sample()
                elif elements > self._recorder.large_result:
                    self._recorder.measure_memory()
        except Exception as error:  # the script must go on, whatever kind of tensor it uses
            warn_once(f"the profile leaves out some calls of {name} ({type(error).__name__}).")
        return result


# They often return their own argument, which is no work for the device.
_MOVES = frozenset(("to", "detach"))


class _FallbackListener:
    """Takes the place of a warning filter's pattern, so it sees even warnings that the script silences.

    Such a warning is the only sign that a runtime ran an operator on the CPU by itself.
    """

    operator: str | None = None

    def match(self, text: str) -> None:
        if found := _FALLS_BACK.search(text):
            self.operator = found[1].partition(".")[0]
