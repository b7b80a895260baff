"""Applying, reporting and undoing, on a module made for the purpose."""

import functools
import pickle
import sys
import types

import pytest

from hf_anydevice.patching import Fix, NotNeeded, Patcher, Registry, State, mentions

SOURCE = """
import functools

@functools.lru_cache
def answer():
    return 1

class Thing:
    @classmethod
    def make(cls):
        return cls.__name__

    @property
    def size(self):
        return 1

    @functools.cached_property
    def weight(self):
        return 1
"""


@pytest.fixture
def add_module(monkeypatch):
    def add(name, source=SOURCE):
        module = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, module)
        exec(source, vars(module))
        return module

    return add


def add_ten(module, backend, patch):
    patch.around(module, "answer")(lambda original: original() + 10)


def started(*fixes, skipped=()):
    described = [Fix(name, modules, repair, "It hurts.", "", "", "") for name, modules, repair in fixes]
    registry = Registry(described, lambda name: name in sys.modules)
    registry.start(object(), skipped)
    return registry


def states(registry):
    return {status.name: status.state for status in registry.status((State.SKIPPED, ""), ())}


def test_a_fix_that_raises_is_rolled_back_whole_and_the_others_go_on(add_module, caplog):
    first, second, third = add_module("first"), add_module("second"), add_module("third")

    def breaks_on_second(module, backend, patch):
        add_ten(module, backend, patch)
        patch.set(module, "extra", 1)
        if module is second:
            raise KeyError("renamed")

    registry = started(
        ("broken", ("first", "second", "third"), breaks_on_second), ("sound", ("third",), add_ten)
    )
    assert (first.answer(), second.answer(), third.answer()) == (1, 1, 11)
    assert not hasattr(first, "extra")
    assert states(registry) == {"broken": "failed", "sound": "applied"}
    [warning] = caplog.messages
    assert all(part in warning for part in ("broken", "KeyError", "renamed", "It hurts."))


def test_each_state_is_reported(add_module):
    def finds_no_gap(module, backend, patch):
        raise NotNeeded("mended upstream")

    add_module("present")
    registry = started(
        ("retired", ("present",), finds_no_gap),
        ("unwanted", ("present",), add_ten),
        ("early", ("wsgiref.demo_that_is_absent", "wsgiref.validate"), add_ten),
        ("homeless", ("wsgiref.absent",), add_ten),
        skipped={"unwanted"},
    )
    assert states(registry) == {
        "retired": "not needed",
        "unwanted": "skipped",
        "early": "waiting",
        "homeless": "not needed",
    }


def test_names_bound_early_follow_two_fixes_and_come_back(add_module):
    library = add_module("library")
    user = add_module("user", "from library import answer, answer as renamed")
    original = library.answer
    registry = started(("one", ("library",), add_ten), ("two", ("library",), add_ten))
    held = functools.partial(library.answer)
    assert (user.answer(), user.renamed(), held()) == (21, 21, 21)
    library.answer.cache_clear()
    assert pickle.loads(pickle.dumps(library.answer)) is library.answer
    registry.stop()
    assert library.answer is user.answer is user.renamed is original
    assert held() == 1


def test_methods_and_properties_keep_their_kind(add_module):
    thing = add_module("library").Thing
    before = dict(vars(thing))
    patch = Patcher()
    for name in ("make", "size", "weight"):
        patch.around(thing, name)(lambda original, self: original(self) * 2)
    assert (thing.make(), thing().size, thing().weight) == ("ThingThing", 2, 2)
    patch.undo()
    assert dict(vars(thing)) == before


def test_an_undo_keeps_what_someone_else_put_on_top(add_module):
    library = add_module("library")
    registry = started(("one", ("library",), add_ten))
    ours = library.answer
    library.answer = lambda: ours() + 100
    registry.stop()
    assert library.answer() == 101


def test_a_family_of_modules_is_served_one_by_one(add_module):
    early = add_module("library.models.a.modeling")
    registry = started(("family", ("library.models.*",), add_ten))
    late, other = add_module("library.models.b"), add_module("library.other")
    registry.apply_for("library.models.b")
    registry.apply_for("library.other")
    assert (early.answer(), late.answer(), other.answer()) == (11, 11, 1)


def test_a_mention_is_a_whole_word_in_code():
    def choose(torch):
        """Serves mps."""
        if torch.is_torch_mlu_available() or torch.device in ("xpu", "dumps"):
            raise ValueError("not for an npu here")

    assert [word for word in ("mlu", "xpu", "mps", "npu") if mentions(choose, word)] == ["mlu", "xpu"]
