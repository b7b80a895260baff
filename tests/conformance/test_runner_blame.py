"""How the runner decides that a fix breaks a test, or mends it."""

import pytest

from anydevice_conformance import results
from anydevice_conformance.runner.attribution import find_fix
from conformance.small_checkout import ran, run_without_torch


def test_a_fix_is_blamed_only_for_a_failure_that_repeats(checkout):
    root = checkout(
        test_hooks="""
        def is_first_time(name):
            note(name)
            return (HERE / "ran").read_text().count(f"{name} {DEVICE} {IS_PATCHED}") == 1
        def test_always(): assert not IS_PATCHED
        def test_once(): assert not (IS_PATCHED and is_first_time("once"))
        def test_first_stock(): assert not IS_PATCHED and is_first_time("lucky")
        """
    )
    [tests] = run_without_torch(root)
    assert {(str(t.stock.status), str(t.patched.status)) for t in tests.values()} == {("pass", "fail")}
    assert [t.verdict is results.Verdict.REGRESSION for t in tests.values()] == [True, False, False]
    assert "passed with the fixes" in tests["test_once"].doubt
    assert "also failed without" in tests["test_first_stock"].doubt


def test_a_test_that_sets_no_seed_draws_the_same_numbers_in_every_lane(checkout):
    root = checkout(
        test_hooks="""
        import random, numpy, torch
        own = random.Random()
        def test_draws_only_when_patched():
            if IS_PATCHED: random.random(), own.random(), numpy.random.rand(), torch.rand(1)
        def test_it():
            numbers = random.random(), own.random(), numpy.random.rand(), torch.rand(1).item(), hash("a")
            note("/".join(map(str, numbers)))
        """
    )
    run_without_torch(root, jobs=3)
    draws = [line.split()[0] for line in ran(root)]
    assert (len(draws), len(set(draws))) == (3, 1)


def test_the_fix_that_mends_an_upstream_test_is_found(checkout, monkeypatch):
    root = checkout(
        test_hooks="""
        def test_it():
            if DEVICE != "cpu":
                import torch
                torch.poisson(torch.ones(1, device=DEVICE))
        """
    )
    [tests] = run_without_torch(root)
    assert tests["test_it"].mended_by == ("missing-operators",)
    monkeypatch.setenv("HF_ANYDEVICE_SKIP", "missing-operators")
    [tests] = run_without_torch(root)
    assert tests["test_it"].verdict is results.Verdict.FAILURE


@pytest.mark.parametrize("likely", ["", "c", "g"])
def test_the_search_finds_a_fix_that_is_needed_and_invents_none(likely):
    for needed in "abcdefg":
        assert find_fix("abcdefg", likely, lambda without: needed in without) == needed  # noqa: B023
    assert find_fix("abcdefg", likely, lambda without: {"a", "b"} <= set(without)) is None
