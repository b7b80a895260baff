"""Runs one case in this process, and keeps what can be compared."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._cases import FEATURES
from ._meter import Costs
from ._trial import Case, Trial, Values


@dataclasses.dataclass(frozen=True)
class Observation:
    values: Values
    costs: Costs
    # The exception, and on later lines its traceback.
    error: str = ""


def observe(case: Case, device: torch.device) -> Observation:
    feature, trial = FEATURES[case.feature], Trial(case, device)
    try:
        if feature.topic == "tracing":
            return Observation(_run(trial, contextlib.nullcontext()), trial.meter.costs)
        values = _run(trial, trial.meter)
        if feature.runs_twice:  # the first run pays for imports and probes, and a fix may heed its mode
            again = _run(trial, trial.host.watching())
            values |= {f"{name} (second run)": value for name, value in again.items()}
        return Observation(values, trial.meter.costs)
    except Exception as error:
        summary = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:200]
        return Observation({}, trial.meter.costs, f"{summary}\n{traceback.format_exc()}")


def _run(trial: Trial, meter: contextlib.AbstractContextManager[Any]) -> Values:
    torch.manual_seed(0)
    with _silence(), _leaving_no_state(), meter:
        values = FEATURES[trial.case.feature].program(trial)
    return {name: _on_host(value) for name, value in values.items()}


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().cpu().clone()  # a clone, as a view would be pickled with all its storage
    return [_on_host(item) for item in value] if isinstance(value, list) else value


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """pytest raises for a log message that is badly formed, which the twin would only print."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _leaving_no_state() -> Iterator[None]:
    """accelerate remembers its device, and older Trainers leave their settings in the environment."""
    environment = dict(os.environ)
    try:
        yield
    finally:
        if state := sys.modules.get("accelerate.state"):
            state.AcceleratorState._reset_state(reset_partial_state=True)
            state.GradientState._reset_state()
        for name in os.environ.keys() - environment.keys():
            if name.startswith("ACCELERATE_"):
                del os.environ[name]
