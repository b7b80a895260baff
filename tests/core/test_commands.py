"""`python -m hf_anydevice`, and how `hf-anydevice fixes` lays its answer out."""

import dataclasses
import json

import pytest

import hf_anydevice
from hf_anydevice import cli
from hf_anydevice import fixes as built_in
from hf_anydevice._catalogue import catalogue
from hf_anydevice.cli import fixes as command
from hf_anydevice.patching import FixStatus, State, fix
from interpreters import run

STATUSES = [
    FixStatus("missing-operators", State.APPLIED, "It raises."),
    FixStatus("cpu-affinity", State.NOT_NEEDED, "only ROCm has it"),
    FixStatus("acme", State.APPLIED, "It [hurts]."),
    FixStatus("trainer-tf32", State.SKIPPED, "named in HF_ANYDEVICE_SKIP"),
    FixStatus("checkpoint-rng", State.APPLIED, "It is wrong."),
]


@pytest.fixture
def fixes(monkeypatch, capsys):
    """The command's lines and exit status on a machine whose fixes have these statuses."""
    acme = fix("acme", "acme", symptom="It [hurts].", upstream="")(lambda *_: None)
    monkeypatch.setattr(command, "catalogue", lambda: [*catalogue(), acme])
    monkeypatch.setattr(command, "_import_libraries", lambda: None)
    monkeypatch.setenv("COLUMNS", "200")

    def call(statuses, *options):
        monkeypatch.setattr(hf_anydevice, "status", lambda: statuses)
        status = cli.main(["fixes", *options])
        return [
            " ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.strip()
        ], status

    return call


def test_the_module_is_the_command_whatever_files_lie_beside_it(tmp_path):
    (tmp_path / "rich.py").write_text("raise ImportError('a file of the user')")
    assert run("-m", "hf_anydevice", "--version", cwd=tmp_path).stdout.split()[1] == hf_anydevice.__version__
    assert "no script" in run("-m", "hf_anydevice", "run", "absent.py", cwd=tmp_path, status=2).stderr


def test_the_fixes_that_are_on_are_grouped_with_the_worst_trouble_first(fixes):
    assert fixes(STATUSES) == (
        [
            *("Wrong results with no error (1)", "checkpoint-rng It is wrong."),
            *("Errors and crashes (1)", "missing-operators It raises."),
            *("Other trouble (1)", "acme It [hurts]."),
            "3 of 5 fixes are on, each beside the trouble that it prevents.",
            "`hf-anydevice fixes --all` says why 2 are off.",
        ],
        0,
    )


def test_all_adds_the_rest_and_json_always_has_it(fixes):
    assert fixes(STATUSES, "--all")[0][6:-1] == [
        *("Switched off (1)", "trainer-tf32 named in HF_ANYDEVICE_SKIP"),
        *("Not needed here (1)", "cpu-affinity only ROCm has it"),
    ]
    assert json.loads("".join(fixes(STATUSES, "--json")[0])) == list(map(dataclasses.asdict, STATUSES))


def test_a_fix_that_failed_is_never_hidden(fixes):
    lines, status = fixes([*STATUSES, FixStatus("sdpa-memory", State.FAILED, "KeyError: 1")])
    assert (lines[6:8], status) == (["Could not be applied (1)", "sdpa-memory KeyError: 1"], 1)


def test_a_machine_with_no_device_gets_one_line(fixes):
    idle = [dataclasses.replace(one, state=State.NOT_NEEDED, reason="there is no device") for one in STATUSES]
    assert fixes(idle)[0] == ["No fix is on: there is no device. `hf-anydevice doctor` checks the set-up."]


def test_each_of_our_own_fixes_names_its_trouble():
    assert [one.name for one in built_in.catalogue() if one.prevents is None] == []


def test_a_wrong_kind_of_trouble_is_refused():
    with pytest.raises(ValueError, match=r"'crashes', not one of .*'errors'"):
        fix("acme", "acme", symptom="", upstream="", prevents="crashes")
