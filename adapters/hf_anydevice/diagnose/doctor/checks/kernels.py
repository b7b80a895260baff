"""Reports which rung decodes each packed format: a vendor's kernel, ours, or plain torch."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from .... import _variables
from ..finding import Finding, ok, warning
from ..trial import LADDER
from . import Evidence

# In whole phrases, by which the privacy filter tells our words from a user's folder called "metal".
_DECODED_BY = {
    "plain torch": "decoded by plain torch",
    "torch": "decoded by torch's own kernel",
    "ggml": "decoded by ggml's kernel from the Hub",
    "Metal": "decoded by our Metal kernels",
    "Triton": "decoded by our Triton kernels",
}
_FAULTS = {
    "wrong": "gives wrong numbers",
    "broken": "does not compile or run",
    "fatal": "ended the process in its trial",
}


def check(evidence: Evidence) -> Iterator[Finding]:
    trial = evidence.trial
    by_rung: dict[str, list[str]] = collections.defaultdict(list)
    by_verdict: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for name, found in trial.kernels.items():
        by_rung[found["rung"]].append(name)
        for rung, verdict in found["verdicts"].items():
            if verdict in _FAULTS or (verdict, found["rung"]) == ("slower", "plain torch"):
                by_verdict[rung, verdict].append(name)
    for rung, names in by_rung.items():
        yield ok("packed", f"Packed weights are {_DECODED_BY[rung]}: {', '.join(names)}.")
    for (rung, verdict), names in by_verdict.items():
        if verdict in _FAULTS:
            message = f"The {rung} kernel {_FAULTS[verdict]}, and is not used: {', '.join(names)}."
            yield warning("packed", f"{message} Please tell us.", "hf-anydevice conformance share")
        else:
            yield ok("packed", f"The {rung} kernel is slower than plain torch here: {', '.join(names)}.")
    if LADDER in trial.failures:
        yield warning(
            "packed",
            f"Trying the kernels for packed weights did not finish: {trial.failures[LADDER].rstrip('. ')}. "
            "A kernel that ended the process is not tried again, and not used.",
            "hf-anydevice doctor",
        )
    elif trial.kernels and not trial.kernel_language and _variables.wants_our_kernels() is not False:
        needed = "torch 2.7 or later" if trial.backend == "mps" else "a build of Triton for this device"
        yield ok("packed", f"Our kernels for packed weights would need {needed}.")
