"""Probing, and keeping what it found. Most tests probe the CPU with made-up rows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_anydevice.backends import Generic
from hf_anydevice.errata import probing
from hf_anydevice.errata.card import Card, State, Verdict
from hf_anydevice.errata.row import Erratum, Known
from hf_anydevice.ops.trials import store
from hf_anydevice.ops.trials.machine import Machine
from interpreters import environment, run

HERE = Path(__file__).parent
MACHINE = Machine("mps", "M2 Max", "15.1", "", "Darwin", "24.1.0", "2.13.0", "0" * 40, "")


class Host(Generic):
    name = device_type = "cpu"


@pytest.fixture
def cache(empty_cache):
    return empty_cache / "errata"


def judged(kernel, way_round=True, machine=MACHINE, known=None, **options):
    """The state of a row whose probe gives, or raises, these. Then how often the probe ran."""
    runs = []

    def probe(device):
        runs.append(answer := kernel if probing.thread.is_unmended else way_round)
        if isinstance(answer, BaseException):
            raise answer
        return answer

    erratum = Erratum("made-up", "cpu", "", "", "", known, [], probe, **options)
    card = Card(Host(), machine, [erratum])
    card.probe([erratum], torch.device("cpu"), lambda: None)
    return card.states.get(erratum), len(runs)


@pytest.mark.parametrize(
    ("probe", "state"),
    [
        ({"kernel": True}, State.ABSENT),
        ({"kernel": True, "known": Known()}, State.ABSENT),
        ({"kernel": True, "known": Known(), "trusts_reports": True}, State.REPORTED),
        ({"kernel": False, "known": Known(">=3"), "trusts_reports": True}, State.WORKED_ROUND),
        ({"kernel": False, "way_round": False}, State.ON_CPU),
        ({"kernel": RuntimeError("refused"), "raises": True}, State.WORKED_ROUND),
        ({"kernel": RuntimeError("no such dtype")}, State.UNREPORTED),
        ({"kernel": RuntimeError("no such dtype"), "known": Known()}, State.REPORTED),
    ],
    ids=str,
)
def test_the_device_decides_once(cache, probe, state):
    assert judged(**probe)[0] == state
    assert judged(**probe) == (state, 0)


def test_a_probe_that_found_no_memory_runs_again(cache):
    assert judged(RuntimeError("out of memory")) == (None, 1)
    assert judged(True) == (State.ABSENT, 1)


def test_a_probe_that_ended_the_process_never_runs_again(cache):
    with pytest.raises(SystemExit):
        judged(SystemExit())
    assert judged(True) == (State.WORKED_ROUND, 0)


@pytest.mark.parametrize("field", Machine._fields)
def test_a_verdict_serves_no_other_machine(cache, field):
    judged(True)
    assert judged(False, machine=MACHINE._replace(**{field: "1.0"}))[0] == State.WORKED_ROUND


def test_a_verdict_serves_no_other_probe(cache, monkeypatch):
    judged(True)
    monkeypatch.setattr("hf_anydevice.errata.card.edition_of", lambda _: "another")
    assert judged(False)[0] == State.WORKED_ROUND


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:-9],
        lambda text: b"\xff\xfe",
        lambda text: b"[]",
        lambda text: text.replace(b'"absent"', b'["absent"]'),
        lambda text: text.replace(b'"format": 1', b'"format": 2'),
    ],
)
def test_a_damaged_file_only_means_that_the_probe_runs_again(cache, damage):
    judged(True)
    [path] = cache.glob("*.json")
    path.write_bytes(damage(path.read_bytes()))
    assert judged(True) == (State.ABSENT, 1)
    assert judged(True) == (State.ABSENT, 0)


def test_a_cache_that_cannot_be_written_only_means_that_the_probe_runs_again(cache):
    cache.touch()  # in the folder's place, since permissions do not bind root
    assert [judged(False), judged(False)] == [(State.WORKED_ROUND, 2)] * 2


def test_a_file_of_the_first_format_still_opens():
    heading, verdicts = store.parse((HERE / "verdicts-v1.json").read_text(), Verdict)
    assert (heading["format"], Machine(**heading["machine"]).chip) == (1, "M3 (simulated)")
    assert set(verdicts.values()) == set(Verdict)


@pytest.mark.parametrize(
    ("known", "release", "covers"),
    [
        (Known("<2.14"), "2.13.0", True),
        (Known("<2.14"), "2.14.0.dev20260709", True),
        (Known("<2.14"), "2.14.0+cpu", False),
        (Known(">=2.14"), "2.14.0a0+rocm7.15", True),
        (Known(system=">=15,<15.1"), "2.13.0", False),
        (Known(chips=("M1", "M2")), "2.13.0", True),
        (Known(platform="Windows"), "2.13.0", False),
    ],
)
def test_reports_cover_their_machines(known, release, covers):
    assert known.covers(MACHINE._replace(torch=release)) == covers


def test_processes_that_start_together_probe_once_and_share_nothing_with_another_simulation(cache):
    code = """
import json, torch
from hf_anydevice.errata import probing
runs, is_right = [], probing.is_right
probing.is_right = lambda *arguments: runs.append(1) or is_right(*arguments)
print(json.dumps([(torch.ones(1, device="mps") * torch.arange(5.0)[3]).item(), bool(runs)]))
"""
    faulty = "mps,faults=cpu-scalar-offset"
    started = [
        subprocess.Popen([sys.executable, "-c", code], env=environment(machine), stdout=subprocess.PIPE)
        for machine in ("mps", faulty, faulty)
    ]
    sound, *others = (json.loads(process.communicate()[0]) for process in started)
    assert (sound, sorted(others)) == ([3, True], [[3, False], [3, True]])
    assert len(list(cache.glob("*.json"))) == 2


def test_a_program_notices_nothing_but_right_numbers(cache):
    faults = "cpu-scalar-offset,pad-of-large-frames,causal-mask-leaks,long-product"
    tests = HERE / "on_device_watch.py"
    run(
        "-m", "pytest", "-p", "no:cacheprovider", tests, simulate=f"mps,faults={faults}", PYTHONPATH=str(HERE)
    )


def test_doctor_names_the_errata_with_the_fixes_off_too():
    command = "-m", "hf_anydevice.cli", "doctor", "--json"
    findings = json.loads(run(*command, simulate="mps,m1=1", HF_ANYDEVICE="0").stdout)["findings"]
    [warned] = [each for each in findings if (each["check"], each["level"]) == ("errata", "warning")]
    assert "long-products" in warned["message"]
    assert "small-variance" not in warned["message"]


@pytest.mark.slow
def test_doctor_names_the_errata_and_says_which_are_worked_round():
    simulate, skipped = (
        "mps,faults=cpu-scalar-offset,unique-of-large-integers,tril-of-infinity",
        "Tril_of_Infinity",
    )
    command = "-m", "hf_anydevice.cli", "doctor", "--json"
    findings = json.loads(run(*command, simulate=simulate, HF_ANYDEVICE_SKIP=skipped).stdout)["findings"]
    said = {(each["level"], each["message"]) for each in findings if each["check"] == "errata"}
    assert (
        "ok",
        "Worked round: cpu-scalar-offset, unique-of-large-integers, attention-refuses-dropout.",
    ) in said
    assert ("warning", "Switched off, so such calls stay wrong: tril-of-infinity.") in said
    assert [each for each in findings if each["check"] == "variable"] == []
