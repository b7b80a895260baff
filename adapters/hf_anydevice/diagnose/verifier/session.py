"""Runs one verification: it chooses which operator calls to check, checks them, and keeps the report."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._messages import warn
from ..._modes import is_traced, unobserved
from ...errata.draft import start_of_row
from ...ops import schemas
from ...patching import Original, Patcher
from .. import on_cpu
from .._sites import relative
from .._watching import hide_from_compiler, process_name, should_report
from . import _script
from ._check import TOO_LARGE, Check, Inconclusive, Unchecked
from ._mode import Mode, lazy_conjugates
from ._places import Places
from ._schedule import Schedule
from .report import Fault, Report

# The device's own report of a failed kernel, which arrives with the next copy and is the user's to see.
_DEVICE_ERRORS = getattr(torch, "AcceleratorError", ())
_SHOWN_ENTRIES = 3
_Result = TypeVar("_Result")


class Verifier:
    def __init__(
        self,
        on_fault: Callable[[Fault, Check], None] | None = None,
        checks_all: bool = False,
        checks_cpu: bool = False,
    ) -> None:
        self.report = Report()
        self.schedule = Schedule(checks_all)
        self.places = Places()
        self._on_fault = on_fault
        self._idle_devices = ("meta",) if checks_cpu else ("meta", "cpu")
        self._is_on = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[Report]:
        """Watch this thread, autograd's, and any that starts meanwhile, as streamed generation's does."""
        hide_from_compiler(Mode.__torch_dispatch__)
        patch = Patcher()
        new_mode = functools.partial(Mode, self.places, self.schedule, self.run, self.leave_out)

        @patch.around(threading.Thread, "_bootstrap_inner")
        def run_thread(original: Original, thread: threading.Thread) -> None:
            mode = new_mode()  # held here, or torch 2.4 frees it while popping it
            torch._C._push_on_torch_dispatch_stack(mode)  # `with` would set flags of the whole process
            try:
                original(thread)
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        self._is_on = True
        try:
            with new_mode():
                yield self.report
        finally:
            self._is_on = False
            patch.undo()

    def run(
        self,
        key: Hashable,
        operator: Any,
        run: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        """Make a call that may still need a check, and check it if it is due."""
        device = self._device_of((arguments, options))
        if device is None:
            self.schedule.settle(key)
        if device is None or not self._is_on or is_traced() or _is_capturing(device):
            return run(*arguments, **options)
        if not self.schedule.is_due(key, operator, [*arguments, *options.items()]):
            if key in self.schedule.settled:
                self._leave_out(operator, "differ from checked ones only a little, in a size or a number")
            return run(*arguments, **options)

        self.report.devices.add(device.type)
        self.places.note_new_call()
        given = schemas.by_name(operator, arguments, options)
        check = self._attempt(key, operator, lambda: Check(operator, given, device))
        result = run(*arguments, **options)
        if check is not None:
            self._attempt(key, operator, lambda: self._conclude(key, check, check.error_in(result)))
        return result

    def leave_out(self, operator: Any, arguments: Any, reason: str) -> None:
        if (operator, reason) not in self.schedule.settled and (device := self._device_of(arguments)):
            self.schedule.settle((operator, reason))
            self.report.devices.add(device.type)
            self._leave_out(operator, reason)

    def _leave_out(self, operator: Any, reason: str) -> None:
        self.report.unchecked.setdefault(reason, collections.Counter())[operator.overloadpacket.__name__] += 1

    def _attempt(self, key: Hashable, operator: Any, step: Callable[[], _Result]) -> _Result | None:
        """Run one step of a check. If it fails, the call is listed as unchecked and the script goes on."""
        try:
            with unobserved(), lazy_conjugates():
                return step()
        except _DEVICE_ERRORS:
            raise
        except Exception as error:
            if self.schedule.is_first_try(key):
                is_foreseen = isinstance(error, Unchecked)
                self._leave_out(operator, str(error) if is_foreseen else f"ended in {type(error).__name__}")
            (self.schedule.try_again if isinstance(error, Inconclusive) else self.schedule.settle)(key)
            return None

    def _conclude(self, key: Hashable, check: Check, error: str) -> None:
        if self.schedule.is_first_try(key):
            self.report.checked += 1
            if check.entries is not None:
                self._leave_out(check.operator, f"{TOO_LARGE} whole, but for one tensor of each shape")
        (self.schedule.try_again if not error and check.proved_little() else self.schedule.settle)(key)
        if not error:
            return
        if known := next((fault for fault in self.report.faults if fault.operator == check.name), None):
            known.wrong_calls += 1
            return
        place = self.places.here()
        remedy = on_cpu.name_for(check.reference.within if check.reference else check.name)
        fault = Fault(
            check.name, _describe(check), error, *place.site, place.module, place.is_backward, remedy
        )
        fault.row = start_of_row(check.operator, fault.call, check.device)
        self.report.faults.append(fault)
        if self._on_fault is not None:
            self._on_fault(fault, check)

    def _device_of(self, arguments: Any) -> torch.device | None:
        devices = (value.device if isinstance(value, Tensor) else value for value in tree_leaves(arguments))
        for device in devices:
            if isinstance(device, torch.device) and device.type not in self._idle_devices:
                return device
        return None


@contextlib.contextmanager
def verifying(keep_data: bool) -> Iterator[Report]:
    folder = Path.cwd()
    verifier = Verifier(lambda fault, check: _write_script(fault, check, folder, keep_data))
    try:
        with verifier.watching() as report:
            yield report
    finally:
        print(verifier.report.text(), file=sys.stderr)


def verify_until_exit(command_process: int, folder: str, keep_data: bool, fault_mark: str) -> None:
    """Any process that finds a fault creates the file `fault_mark`, from which the command learns of it."""

    def on_fault(fault: Fault, check: Check) -> None:
        """Report it at once, because a long run may be killed and a forked worker runs no exit handler."""
        with contextlib.suppress(OSError):  # the command may be gone
            Path(fault_mark).touch()
        warn(f"{fault.operator} is wrong at {relative(fault.file)}:{fault.line}: {fault.error}.")
        _write_script(fault, check, Path(folder), keep_data)

    def finish() -> None:
        process = process_name(command_process)
        if should_report(process, is_idle=not report.devices):
            print(f"\n{report.text(process)}", file=sys.stderr)
        with contextlib.suppress(RuntimeError):  # another thread may have imported torch
            stack.close()

    stack = contextlib.ExitStack()
    report = stack.enter_context(Verifier(on_fault).watching())
    atexit.register(finish)


def _write_script(fault: Fault, check: Check, folder: Path, keep_data: bool) -> None:
    try:
        fault.script = str(_script.write(check, folder, keep_data))
    except OSError as error:
        warn(f"could not write a script for {fault.operator} into {folder}: {error.strerror}.")


def _is_capturing(device: torch.device) -> bool:
    """A graph that is being recorded must not wait for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _describe(check: Check) -> str:
    def show(value: Any) -> str:
        if isinstance(value, Tensor):
            strides = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
        if isinstance(value, list) and schemas.tensors_in(value):
            return (
                f"[{', '.join(map(show, value[:_SHOWN_ENTRIES]))}{', ...' * (len(value) > _SHOWN_ENTRIES)}]"
            )
        return str(value)

    shown = [
        show(value) if isinstance(value, Tensor) else f"{parameter.name}={show(value)}"
        for parameter, value in zip(check.operator._schema.arguments, check.given.values(), strict=True)
        if isinstance(value, Tensor) or value != parameter.default_value
    ]
    return f"{check.operator.__name__.removesuffix('.default')}({', '.join(shown)})"


@contextlib.contextmanager
def checking_every_call(device: torch.device) -> Iterator[Report]:
    """It prints and writes nothing, and checks the CPU too if that is the device."""
    with Verifier(checks_all=True, checks_cpu=device.type == "cpu").watching() as report:
        yield report
