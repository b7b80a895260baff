"""Applying, reporting and undoing, on a module made for the purpose."""

import contextlib
import functools
import inspect
import itertools
import pickle
import sys
import types

import cloudpickle
import dill
import pytest
import torch  # noqa: F401  # the registry asks it about modes, and its import would start the real fixes then

from hf_anydevice.patching import Fix, NotNeeded, Patcher, Registry, State, fix

SOURCE = """
import functools

@functools.lru_cache
def answer():
    return 1

def mixed(a, b=2, /, c=3, *, d, e=5, **more) -> dict:
    "Its own words."
    return dict(a=a, b=b, c=c, d=d, e=e, **more)

def starred(a, b=2, *rest):
    return a, b, rest

@functools.wraps(mixed)
def decorated(self, *args, **kwargs):
    return mixed(self, *args, **kwargs)

def _hidden():
    return 1

alias = _hidden
table = {"kept": alias}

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
    described = [Fix(name, modules, repair, "It hurts.") for name, modules, repair in fixes]
    registry = Registry(described, lambda name: name in sys.modules)
    registry.start(types.SimpleNamespace(name="test"), skipped)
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
        ("early", ("wsgiref.validate",), add_ten),
        ("homeless", ("no_such_library.part",), add_ten),
        ("moved", ("json.absent",), add_ten),
        ("moved but retired", ("json.absent",), finds_no_gap),
        skipped={"unwanted"},
    )
    assert states(registry) == {
        "retired": "not needed",
        "unwanted": "skipped",
        "early": "waiting",
        "homeless": "not needed",
        "moved": "failed",
        "moved but retired": "not needed",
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


def passing(original, *arguments, **options):
    return original(*arguments, **options)


@pytest.mark.parametrize("name", ["mixed", "starred", "decorated", "alias", "answer"])
def test_a_wrapped_function_looks_and_pickles_as_before(add_module, name):
    library = add_module("library")
    original, patch = getattr(library, name), Patcher()
    patch.around(library, name)(passing)
    wrapped = getattr(library, name)
    assert wrapped is not original
    for describe in (inspect.signature, inspect.getdoc, inspect.getfullargspec)[
        : 2 if name == "answer" else 3
    ]:
        assert describe(wrapped) == describe(original)
    for pickler in (pickle, dill, cloudpickle):
        stored = pickler.dumps(wrapped)
        assert b"anydevice" not in stored
        assert pickle.loads(stored) is wrapped


def test_every_way_of_passing_arguments_arrives(add_module):
    library, patch = add_module("library"), Patcher()
    for name in ("mixed", "starred", "decorated"):
        patch.around(library, name)(passing)
    assert library.mixed(1, d=4, z=0) == {"a": 1, "b": 2, "c": 3, "d": 4, "e": 5, "z": 0}
    assert library.decorated(0, 1, 2, d=3, e=4) == {"a": 0, "b": 1, "c": 2, "d": 3, "e": 4}
    assert (library.starred(a=1), library.starred(1, 3, 4)) == ((1, 2, ()), (1, 3, (4,)))
    with pytest.raises(TypeError, match=r"^mixed\(\) missing 1 required keyword-only argument: 'd'"):
        library.mixed(1)


def test_a_wrapper_that_no_longer_fits_fails_when_it_is_applied_and_not_at_a_call(add_module, caplog):
    def outdated(module, backend, patch):
        patch.around(module, "mixed")(lambda original, a, b: None)

    library = add_module("library")
    assert states(started(("outdated", ("library",), outdated))) == {"outdated": "failed"}
    assert "mixed has other parameters" in caplog.text
    assert library.mixed(1, d=4)["a"] == 1


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_changes_to_one_place_leave_in_any_order_and_come_back(add_module, order):
    library = add_module("library")
    original, patches = library.alias, [Patcher() for _ in order]

    def apply(number, patch):
        patch.around(library, "alias", [library.table])(lambda original: original() + 10 ** (number + 1))
        patch.set(library, "extra", number)
        patch.set_item(library.table, "extra", number)

    for number, patch in enumerate(patches):
        apply(number, patch)
    held, left = functools.partial(library.alias), set(order)
    for number in order:
        assert held() == library.table["kept"]() == 1 + sum(10 ** (each + 1) for each in left)
        assert library.extra == library.table["extra"] == max(left)
        patches[number].undo()
        left.remove(number)
    assert library.table == {"kept": original}
    assert library.alias is library._hidden is original
    assert not hasattr(library, "extra")
    apply(0, Patcher())
    assert held() == 11


def test_undoing_an_entry_keeps_what_someone_else_put_there():
    table, patch = {"key": "stock"}, Patcher()
    patch.set_item(table, "key", "ours")
    table["key"] = "theirs"
    patch.undo()
    assert table == {"key": "theirs"}


@pytest.mark.parametrize(
    ("releases", "is_needed"),
    [(">=2", True), ("<999", True), (">=2, <999", True), (">=999", False), ("<2", False), (">=1,<2", False)],
)
def test_the_declared_releases_decide(releases, is_needed):
    declared = fix("named", "library", symptom="", upstream="", releases={"torch": releases})(print)
    with contextlib.nullcontext() if is_needed else pytest.raises(NotNeeded, match="torch"):
        declared.require_gap(types.SimpleNamespace(name="any"))


def test_releases_that_cannot_be_read_are_refused():
    with pytest.raises(ValueError, match="releases of torch"):
        fix("named", "library", symptom="", upstream="", releases={"torch": "2.4 and later"})
