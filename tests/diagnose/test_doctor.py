"""The doctor as a whole: its trial, this package's variables, and what it may print."""

import dataclasses
import json
import os
import platform
import subprocess
import sys
import venv

import psutil
import pytest

from hf_anydevice import cli
from hf_anydevice._installer import Conda, UvPip, UvProject, UvRun
from hf_anydevice.diagnose import doctor
from hf_anydevice.diagnose.doctor.trial import FIXES
from interpreters import environment, run, run_code


def examine(computer, seconds=60):
    """With a real trial, which meets the computer's torch before the installed one."""
    machine = dataclasses.replace(computer.machine, search_path=[*computer.machine.search_path, *sys.path])
    return {finding.check: finding for finding in doctor.examine(machine, seconds).findings}


def command(*options, **settings):
    report = json.loads(run("-m", "hf_anydevice.cli", "doctor", "--json", *options, **settings).stdout)
    return report, {finding["check"]: finding for finding in report["findings"]}


def test_no_torch(computer):
    report = doctor.examine(computer.machine, 60)
    assert [(each.check, each.commands) for each in report.findings] == [
        ("torch", ("python -m pip install torch",))
    ]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise OSError('libamdhip64.so.7: cannot open shared object file')", "OSError: libamdhip64.so.7"),
        (
            "import os; print('noise', end=''); os.write(2, b'HSA \\xff fault\\n'); os.kill(os.getpid(), 9)",
            "fault",
        ),
        ("import os; os.kill(os.getpid(), 9)", "signal 9"),
        ("raise SystemExit(0)", "status 0"),
    ],
)
def test_a_torch_that_dies_on_import_does_not_stop_the_other_checks(computer, code, words):
    computer.add_amd_cards(110000)
    computer.install_torch("2.13.0+cu130", cuda="13.0", code=code)
    findings = examine(computer)
    assert words in findings["torch"].message
    assert findings["torch"].level == findings["wheel"].level == "problem"


def test_a_torch_that_hangs_is_ended(computer):
    computer.install_torch("2.13.0", code="import time; time.sleep(600)")
    before = psutil.Process().children()
    assert "no answer within 0.5 s" in examine(computer, 0.5)["torch"].message
    started = [child for child in psutil.Process().children() if child not in before]
    assert psutil.wait_procs(started, timeout=30)[1] == []


@pytest.mark.parametrize(("timed_out", "advice"), [(False, "pip check"), (True, "--timeout 600")])
def test_libraries_that_do_not_import(computer, timed_out, advice):
    computer.install_torch("2.13.0")
    ending = {"last_step": FIXES, "failures": {FIXES: "it ended"}, "timed_out": timed_out}
    assert computer.finding("libraries", **ending).commands[0].endswith(advice)


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_wrong_numbers_are_a_problem(computer, error):
    computer.install_torch("2.13.0")
    finding = computer.finding("device", device="cuda", errors={"float32": 1e-6, "float16": error})
    assert finding.level == "problem"
    assert "wrong in float16." in finding.message


@pytest.mark.parametrize(
    ("name", "value", "level", "words"),
    [
        ("HF_ANYDEVICE", "maybe", "problem", "takes 1 or 0"),
        ("HF_ANYDEVICE_REDIRECT", "cuda", "problem", "takes 1 or 0"),
        ("HF_ANYDEVICE_SKIP", "no-such-fix", "problem", "names no such fix"),
        ("HF_ANYDEVICE", " Off ", "warning", "every fix off"),
        ("HF_ANYDEVICE_DEVICES", "mps", "warning", "Did you mean HF_ANYDEVICE_DEVICE?"),
    ],
)
def test_our_own_variables(computer, name, value, level, words):
    computer.set(name, value)
    finding = computer.finding("variable")
    assert (finding.level, finding.commands) == (level, (f"unset {name}",))
    assert words in finding.message


def test_a_simulated_card_that_the_wheel_lacks():
    report, findings = command(simulate="rocm,arch=gfx1031", status=1, HF_ANYDEVICE="0")
    assert not report["ok"]
    assert report["facts"]["device"].startswith("simulated")
    assert findings["gfx-target"]["commands"][-1].endswith('"torch[device-gfx1031]"')


def test_a_package_that_is_only_on_the_path_has_no_hook(computer, tmp_path):
    venv.create(bare := tmp_path / "bare")
    computer.install_torch("2.13.0", code="raise SystemExit(0)")
    path = os.pathsep.join([*computer.machine.search_path, *sys.path])
    arguments = [bare / "bin" / "python", "-m", "hf_anydevice.cli", "doctor", "--json"]
    finished = subprocess.run(arguments, env=environment(PYTHONPATH=path), capture_output=True, check=False)
    assert "hook" in [finding["check"] for finding in json.loads(finished.stdout)["findings"]]
    assert "hook" not in examine(computer)


@pytest.mark.parametrize(("version", "is_tested"), [("2.3.1", False), ("2.4.0", True), ("3.0.0a0", False)])
def test_a_release_outside_those_under_test(computer, version, is_tested):
    computer.install("torch", version)
    computer.install_torch(version, code="raise SystemExit(0)")
    finding = examine(computer).get("releases")
    assert (finding is None) == is_tested
    assert is_tested or finding.message.startswith(f"torch {version} is outside the releases under test")


def test_a_wrong_simulator_profile():
    _, findings = command(simulate="tpu", status=1)
    assert "no simulator profile 'tpu'" in findings["variable"]["message"]
    assert "torch" not in findings


def test_a_device_that_does_not_exist():
    _, findings = command(status=1, HF_ANYDEVICE_DEVICE="mpss")
    assert "takes one of mlu, mps" in findings["variable"]["message"]


def test_a_working_device_and_a_fix_that_fails(tmp_path):
    # An accelerate whose insides have all moved, as a future release's may.
    (tmp_path / "accelerate" / "utils").mkdir(parents=True)
    (tmp_path / "transformers").mkdir()
    for name in (
        "transformers/__init__",
        "accelerate/__init__",
        "accelerate/utils/__init__",
        "accelerate/utils/memory",
    ):
        (tmp_path / f"{name}.py").write_text("__version__ = '99.0'")
    (folder := tmp_path / "project").mkdir()
    _, findings = command(simulate="mps", status=1, cwd=folder, PYTHONPATH=str(tmp_path))
    assert findings["device"]["message"].startswith("mps multiplies matrices as the CPU does, in float32")
    assert "could not be applied: AttributeError" in findings["fixes"]["message"]
    assert not list(folder.iterdir())


def test_the_text_is_fit_to_paste(tmp_path):
    home = tmp_path / "people" / "wilhelmina"
    (home / "torch").mkdir(parents=True)
    complaint = f"\x1b[31m[bold]wilhelmina@{platform.node()}: cannot load "
    (home / "torch" / "__init__.py").write_text(f"raise OSError({complaint!r} + __file__)")
    settings = {
        "HOME": str(home),
        "LOGNAME": "wilhelmina",
        "HF_TOKEN": "hf_private",
        "NEUWARE_HOME": f"{home}/sdk",
    }
    finished = run(
        "-m", "hf_anydevice.cli", "doctor", status=1, PYTHONPATH=str(home), COLUMNS="300", **settings
    )
    assert "[bold]<hidden>: cannot load <path>/torch/__init__.py" in finished.stdout
    for secret in ("wilhelmina", str(tmp_path), "hf_private", "\x1b", "Traceback"):
        assert secret not in finished.stdout + finished.stderr


def test_values_and_errors_lose_their_private_words(computer):
    computer.install_torch("2.13.0+zorblax")
    for name in ("VK_DRIVER_FILES", "HF_ANYDEVICE_SKIP", "ZORBLAX_VISIBLE_DEVICES", "HF_ANYDEVICE_ZORBLAX"):
        computer.set(name, "/data/zorblax,zorblax")
    failures = {FIXES: f"OSError: 401 for ada@zorblax.example with hf_{'Zorblax' * 5}"}
    text = json.dumps(dataclasses.asdict(computer.report(failures=failures, device_name="zorblax-7")))
    assert "zorblax" not in text.lower()
    assert "OSError: 401 for <hidden> with <hidden>" in text


def test_a_name_that_is_one_of_our_words_spoils_no_advice(computer):
    computer.add_amd_cards(100301)
    computer.install_torch("2.13.0+rocm7.1", hip="7.1")
    usual = computer.finding("gfx-target", built_targets=["gfx1100"])
    for name in ("code", "pip", "install"):
        computer.set("LOGNAME", name)
        assert computer.finding("gfx-target", built_targets=["gfx1100"]) == usual


def test_it_needs_neither_torch_nor_posix():
    run_code(
        """
        import os, sys
        for name in ("pwd", "grp", "fcntl", "resource", "termios", "torch"):
            sys.modules[name] = None
        for name in ("getuid", "geteuid", "getgid", "getgroups", "uname", "killpg", "setsid"):
            delattr(os, name)
        from hf_anydevice.diagnose import doctor
        report = doctor.examine(doctor.Machine("Windows", "AMD64", search_path=[]), 60)
        assert report.problem_count == 1
        """,
        HOME="/nowhere",
    )


@pytest.mark.parametrize("seconds", ["0", "nan", "1e9"])
def test_a_wrong_time_limit(capsys, seconds):
    assert cli.main(["doctor", "--timeout", seconds]) == 2
    assert "--timeout takes" in capsys.readouterr().err


@pytest.mark.parametrize("installer", [UvPip(), UvProject(), UvRun()], ids=lambda each: each.name)
def test_every_line_is_for_the_tool_in_use(computer, installer):
    computer.machine = dataclasses.replace(computer.machine, installer=installer)
    computer.add_amd_cards(110000)
    computer.install_torch("2.9.0+cu130", cuda="13.0")
    computer.set("HF_ANYDEVICE_DEVICE", "vulkan")
    report = computer.report(hook_ran=False, refusal="No plug-in.")
    checks = ("wheel", "vulkan-plugin", "plugin-torch", "hook")
    lines = [finding.commands for finding in report.findings if finding.check in checks]
    assert [{line.split()[0] for line in each} for each in lines] == [{"uv"}] * len(checks)
    assert report.facts["installer"] == installer.name


def test_condas_libraries_are_offered_only_beside_a_torch_that_works(computer):
    computer.machine = dataclasses.replace(computer.machine, installer=Conda(torch_packages=("pytorch",)))
    computer.install_torch("2.13.0")
    computer.uninstall("accelerate")
    assert computer.finding("libraries", device="mps").commands[0].startswith("conda install")
    assert computer.finding("libraries").commands == ("python -m pip install accelerate",)


@pytest.mark.parametrize(("mark", "tool"), [("uv-receipt.toml", "uv tool"), ("pipx_metadata.json", "pipx")])
def test_an_environment_of_its_own_is_told_from_a_missing_torch(computer, mark, tool):
    computer.write(f"{computer.machine.prefix}/{mark}")
    assert computer.complaints() == ["problem isolated"]
    assert computer.finding("isolated").commands == (f"{tool} uninstall hf-anydevice",)
