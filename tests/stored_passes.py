"""The names of the tests that passed before, so that none can turn into a skip, or vanish, unnoticed."""

import importlib.metadata
import os
from pathlib import Path

FOLDER = Path(__file__).with_name("passes")
LINE_N = Path(__file__).parents[1] / "requirements" / "line-n.txt"


def are_for_these_releases():
    """Other releases skip other tests."""
    pin = f"transformers=={importlib.metadata.version('transformers')}"
    return pin in LINE_N.read_text().split() and importlib.metadata.version("torch").startswith("2.13.")


def assert_still_pass(list_name, passed):
    """A test that is not on the list may pass too. With WRITE_PASSES=1, the list is written anew."""
    assert passed, "No test passed."
    if not are_for_these_releases():
        return
    path = FOLDER / f"{list_name}.txt"
    if os.environ.get("WRITE_PASSES") == "1":
        path.write_text("".join(f"{name}\n" for name in sorted(passed)))
    advice = "run `make passes`, or this test alone with WRITE_PASSES=1, and commit the list"
    assert path.exists(), f"There is no {path}. To make it, {advice}."
    lost = sorted(set(path.read_text().splitlines()).difference(passed))
    assert not lost, f"These no longer pass. If that is intended, {advice}.\n" + "\n".join(lost)
