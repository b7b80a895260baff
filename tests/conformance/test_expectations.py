"""The lists of known failures."""

from pathlib import Path

import msgspec
import pytest

from anydevice_conformance import expectations, results
from anydevice_conformance.errors import ConformanceError

LIST = """
version = 1

[[failure]]
reason = "Only on old releases."
packages = { transformers = "<5" }
tests = ["a/*"]

[[failure]]
reason = "Only on a real card."
kind = "hardware"
tests = ["a/*"]

[[failure]]
reason = "It asks for float64."
applies = false
tests = ["a/b.py::test[x]", " a/c.py::* "]
"""


def load(sample_path, own_file):
    result = results.read(sample_path)
    return expectations.Expectations(result.device, result.environment, own_file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_entry_holds_for_its_tests_versions_and_kind_of_device(encoding, sample_path, saved):
    known = load(sample_path, saved(LIST.replace("\n", "\r\n").encode(encoding)))
    float64 = results.KnownFailure("It asks for float64.", applies=False)
    assert known.of("a/b.py::test[x]") == known.of("a/c.py::anything") == float64
    assert known.of("a/b.py::testx") is known.of("a/b.py::test[x]2") is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[[failure]]\ntests = ["a"]', "reason"),
        ('[[failure]]\nreason = " "\ntests = ["a"]', "reason"),
        ('[[failure]]\nreason = "r"\ntests = ["a"]\napply = false', "apply"),
        ('[[failure]]\nreason = "r"\ntests = ["a"]\npackages = {torch = "new"}', "range"),
        ("a/b.py::test", "line 1"),
        ("version = 2", "format version 2"),
    ],
)
def test_a_bad_list_is_refused_by_name(text, words, sample_path, saved):
    with pytest.raises(ConformanceError, match=rf"ours\.toml.*{words}"):
        load(sample_path, saved(text.encode(), "ours.toml"))


@pytest.mark.parametrize(
    "path", sorted(Path(expectations.__file__).parent.glob("*/*.toml")), ids=lambda p: p.stem
)
def test_a_shipped_list_is_valid(path, sample_path):
    result = results.read(sample_path)
    device = msgspec.structs.replace(result.device, backend=path.stem)
    assert expectations.Expectations(device, result.environment).of("smoke/no_such_test") is None
