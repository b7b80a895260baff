"""Takes what is private out of a result, before it is written to a file that people post."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Collection

from msgspec.structs import replace

from hf_anydevice.diagnose.privacy import public_text

from ..expectations import shipped_reasons
from ..results import MODES, Result, Test

_LONGEST_MESSAGE = 3000


def public_result(result: Result, ids_from_checkouts: Collection[str]) -> Result:
    """The names of our own tests and of those from PyPI are public. A checkout may hold the user's own."""
    message, our_reasons = functools.cache(_public_message), shipped_reasons()
    uses: collections.Counter[str] = collections.Counter()

    def public_test(test: Test) -> Test:
        outcomes = {mode: getattr(test, mode) for mode in MODES}
        test = replace(
            test,
            **{
                mode: replace(outcome, message=message(outcome.message)) for mode, outcome in outcomes.items()
            },
            mended_by=tuple(map(message, test.mended_by)),
        )
        if test.known and test.known.reason not in our_reasons:
            test = replace(test, known=replace(test.known, reason=message(test.known.reason)))
        if test.id not in ids_from_checkouts:
            return test
        name = _public_id(test.id)
        uses[name] += 1  # two tests may differ only in what is now hidden
        return replace(
            test, id=name if uses[name] == 1 else f"{name} #{uses[name]}", feature=message(test.feature)
        )

    device, environment = result.device, result.environment
    return replace(
        result,
        device=replace(device, description=message(device.description), profile=message(device.profile)),
        environment=replace(
            environment, packages={name: message(version) for name, version in environment.packages.items()}
        ),
        notes=list(map(message, result.notes)),
        tests=list(map(public_test, result.tests)),
    )


def _public_id(test_id: str) -> str:
    """The folders come from our catalogue of suites, so only what follows them is checked."""
    place, bracket, parameters = test_id.partition("[")
    file, *names = place.split("::")
    folder, slash, file = file.rpartition("/")
    place = folder + slash + "::".join(map(public_text, [file, *names]))
    # pytest joins parameters with a hyphen. A private name may have hyphens too, so all of them go together.
    pieces = re.sub(r"\]$", "", parameters).split("-")
    is_public = all(public_text(piece) == piece for piece in pieces)
    return place + (bracket + parameters if is_public else "[<hidden>]")


def _public_message(text: str) -> str:
    text = public_text(text)
    # It is shortened only now, because a cut could leave half of a name.
    if len(text) > _LONGEST_MESSAGE:
        return f"{text[: _LONGEST_MESSAGE // 2]}\n[…]\n{text[-_LONGEST_MESSAGE // 2 :]}"
    return text
