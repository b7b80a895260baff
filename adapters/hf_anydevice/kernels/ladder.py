"""Chooses what serves a call: a vendor's kernel, ours, or plain torch.

A rung is taken only if its trial shows it to be right, and faster than the best of those below it.
"""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import _variables, backends
from .._messages import warn_once
from ..ops.trials import machine
from ..ops.trials.apart import in_own_thread, leaving_no_trace
from ..ops.trials.store import Store, edition_of
from . import vendors
from .encoding import Encoding
from .trial import Call, Trial, Verdict

PLAIN = "plain torch"
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FAULTS = {
    Verdict.WRONG: "gives wrong numbers",
    Verdict.BROKEN: "does not compile or run",
    Verdict.FATAL: "ended the process in an earlier trial",
}


class Rung(NamedTuple):
    name: str
    # None for plain torch.
    kernels: Any = None
    # What its verdicts depend on, beside the machine and the source in this folder.
    release: str = ""
    is_ours: bool = False


class Choice(NamedTuple):
    rung: Rung
    # By the name of each rung that was tried.
    verdicts: dict[str, Verdict]


NO_KERNEL = Choice(Rung(PLAIN), {})
# Callers keep the rungs that were chosen here, under keys of their own. It is emptied when one is dropped.
chosen: dict[Hashable, Any] = {}
# By rung and format. A fault in one kind of call rules out all the others.
_faults: dict[str, Verdict] = {}
_lock = threading.Lock()


def choose(call: Call, plain: Any) -> Choice | None:
    """`plain` has the kernels' methods in plain torch. None means that no trial can run just now."""
    backend = backends.for_device(call.device)
    if backend is None or call.dtype not in DTYPES:
        return NO_KERNEL
    try:
        rungs = _rungs(call, backend)
    except Exception as error:  # such as another interface to ggml's kernels
        return _without_kernels(error)
    if not rungs:
        return NO_KERNEL
    if backend.is_recording_graph():
        return None
    with _lock, backend.selected(call.device.index or 0):
        # The trial's thread has another stream. An error that arrives here is from the user's own work.
        backend.synchronize()
        try:
            return in_own_thread(functools.partial(_Climb(call, plain, backend).run, rungs))
        except Exception as error:  # the user's product is computed whatever becomes of ours
            return _without_kernels(error)


def _without_kernels(error: Exception) -> Choice:
    warn_once(f"could not try the kernels for packed weights, so none is used. {_summary(error)}")
    return NO_KERNEL


def withdraw(
    rung: Rung, encoding: Encoding, dtype: torch.dtype, device: torch.device, error: Exception
) -> None:
    """For a kernel that raised after its trial: a new process, or another alignment, compiles it anew."""
    backend = backends.for_device(device)
    if backend is None or backend.is_out_of_memory(error):
        raise error
    _drop(rung, encoding, dtype, Verdict.BROKEN, _summary(error))


def _drop(rung: Rung, encoding: Encoding, dtype: torch.dtype, fault: Verdict, advice: str) -> None:
    _faults[_kernel_name(rung, encoding, dtype)] = fault
    chosen.clear()
    warn_once(
        f"the {rung.name} kernel for {_format_name(encoding)} weights {FAULTS[fault]} on this device, so it "
        f"is not used. The results are right without it, but slower. {advice}"
    )


def _rungs(call: Call, backend: backends.Backend) -> list[Rung]:
    """Those that read this matrix, from the lowest up."""
    rungs = []
    if _variables.wants_our_kernels() is not False and (language := backend.kernel_language()):
        rungs += _ours(language)
    if call.use == "product":
        rungs.append(Rung("torch", vendors.TorchInt8()))
        if ggml := vendors.Ggml.if_loaded():
            rungs.append(Rung("ggml", ggml, ggml.source))
    return [rung for rung in rungs if rung.kernels.serves(call.encoding, call.parts)]


class _Climb:
    """The trials for one kind of call, from the lowest rung up."""

    def __init__(self, call: Call, plain: Any, backend: backends.Backend) -> None:
        self._call, self._plain, self._backend = call, plain, backend
        self._wish = _variables.wants_our_kernels()

    def run(self, rungs: list[Rung]) -> Choice:
        best, verdicts = Rung(PLAIN), {}
        for rung in rungs:
            if verdict := self._verdict(rung, best):
                verdicts[rung.name] = verdict
            if verdict in (Verdict.FASTER, Verdict.RIGHT):
                best = rung
                if rung.is_ours and self._wish:
                    break
        if best.kernels is None and Verdict.SLOWER in verdicts.values():
            warn_once(
                f"the kernel for {_format_name(self._call.encoding)} weights is slower than plain torch on "
                "this device, so plain torch serves those calls."
            )
        return Choice(best, verdicts)

    def _verdict(self, rung: Rung, rival: Rung) -> Verdict | None:
        kernel = _kernel_name(rung, self._call.encoding, self._call.dtype)
        if kernel in _faults:
            return _faults[kernel]
        name = f"{kernel}: {self._details()}, against {rival.name}"
        is_timed = not (rung.is_ours and self._wish)
        card = machine.describe(self._backend, self._call.device.index or 0)
        store = Store("kernels", Verdict, card, f"{edition_of(Path(__file__).parent)} {rung.release}".strip())
        advice = f"To try it again, delete {store.path}."
        with store.locked():
            stored = store.read()
            faults = (one for key, one in stored.items() if one in FAULTS and key.startswith(f"{kernel}:"))
            verdict = next(faults, stored.get(name))
            if verdict is None or (is_timed and verdict is Verdict.RIGHT):
                mark = functools.partial(store.write, stored | {name: Verdict.FATAL})
                with leaving_no_trace(self._backend, self._call.device):
                    verdict, error = self._try(rung, rival if is_timed else None, mark)
                    self._backend.synchronize()  # raises if the kernel has left the device unusable
                    # A compiler that is missing today may be there tomorrow.
                    store.write(stored if verdict in (None, Verdict.BROKEN) else stored | {name: verdict})
                advice = error or advice
        if verdict is Verdict.FATAL:
            advice = f"If something else ended that process, delete {store.path} to try it again."
        if verdict in FAULTS:
            _drop(rung, self._call.encoding, self._call.dtype, verdict, advice)
        return Verdict.RIGHT if verdict is Verdict.SLOWER and not is_timed else verdict

    def _try(self, rung: Rung, rival: Rung | None, mark: Callable[[], None]) -> tuple[Verdict | None, str]:
        """No verdict if the trial shows nothing. The text is the error of a broken kernel."""
        try:
            trial = Trial(self._call, self._plain, self._backend)
        except Exception:  # plain torch gives nothing to compare with, which is no fault of the kernel
            return None, ""
        mark()  # no sooner, since whatever ends the process from here on is blamed on the kernel
        try:
            if not trial.is_right(rung.kernels):
                return Verdict.WRONG, ""
            if rival is None:
                return Verdict.RIGHT, ""
            is_faster = trial.is_faster(rung.kernels, rival.kernels or self._plain)
            return Verdict.FASTER if is_faster else Verdict.SLOWER, ""
        except Exception as error:  # each compiler fails in its own way
            if self._backend.is_out_of_memory(error):
                return None, ""
            return Verdict.BROKEN, _summary(error)

    def _details(self) -> str:
        use, encoding, parts, _, count, has_bias, is_stack = self._call
        types = " ".join(f"{role}={part.dtype}" for role, part in parts.items())
        kind = use + " with bias" * has_bias + " by expert" * is_stack
        return f"{kind} of {_bucket(count)}, {encoding}, {types}"


def _format_name(encoding: Encoding) -> str:
    if encoding.family == "scaled":
        return f"{encoding.bits}-bit {encoding.codes or 'integer'}"
    return encoding.family.upper()


def _kernel_name(rung: Rung, encoding: Encoding, dtype: torch.dtype) -> str:
    return f"{rung.name}, {_format_name(encoding)}, {dtype}"


def _bucket(count: int) -> int:
    """Counts up to the same power of two share a trial."""
    return 1 << (count - 1).bit_length()


@functools.cache
def _ours(language: str) -> list[Rung]:
    try:
        kernels = importlib.import_module(f"{__package__}.{language.lower()}")
    except Exception as error:  # such as a release of Triton that lacks what they use
        warn_once(f"the {language} kernels do not load, so they are not used. {_summary(error)}")
        return []
    compiler = importlib.import_module("triton").__version__ if language == "Triton" else ""
    return [Rung(language, kernels, compiler, is_ours=True)]


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
