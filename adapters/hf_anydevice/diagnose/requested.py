"""Starts the profiler and the verifier in a script, if `hf-anydevice run` has asked for them."""

import json
import os

from .._variables import PROFILER_REQUEST, VERIFIER_REQUEST

_started: set[str] = set()


def start() -> None:
    """Call this once torch is imported. Each variable holds its tool's arguments, as a JSON list."""
    if PROFILER_REQUEST in os.environ and PROFILER_REQUEST not in _started:
        _started.add(PROFILER_REQUEST)  # before the import, which leads back to this function
        from .profiler._session import profile_until_exit

        profile_until_exit(*json.loads(os.environ[PROFILER_REQUEST]))
    if VERIFIER_REQUEST in os.environ and VERIFIER_REQUEST not in _started:
        _started.add(VERIFIER_REQUEST)
        from .verifier.session import verify_until_exit

        verify_until_exit(*json.loads(os.environ[VERIFIER_REQUEST]))
