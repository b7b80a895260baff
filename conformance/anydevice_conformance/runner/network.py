"""Asks once whether the Hub can be reached, so that no test waits for it."""

from __future__ import annotations

import contextlib
import functools
import http.client
import threading
import urllib.error
import urllib.request

OFFLINE = {"HF_HUB_OFFLINE": "1"}
_SECONDS = 5


@functools.cache
def has_hub() -> bool:
    from huggingface_hub import constants

    return not constants.HF_HUB_OFFLINE and answers(constants.ENDPOINT)


def answers(address: str, seconds: float = _SECONDS) -> bool:
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
            with contextlib.suppress(urllib.error.HTTPError):  # a refusal is an answer too
                urllib.request.urlopen(
                    urllib.request.Request(address, method="HEAD"), timeout=seconds
                ).close()
            answered.set()

    # The timeout does not cover looking up the name, which can take minutes.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    return answered.is_set()
