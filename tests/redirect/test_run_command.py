"""`hf-anydevice run` behaves as `python` does."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from interpreters import environment, run

RUN = "-m", "hf_anydevice.cli", "run"
SHOW_ITSELF = """
import sys
print(__name__, __file__, sys.argv, sys.path[0], repr(sys.stdin.read()))
def fail():
    raise KeyError("cuda")
sys.exit(7) if "exit" in sys.argv else fail()
"""


def outcome(*arguments, cwd):
    finished = subprocess.run(
        [sys.executable, *arguments],
        input="typed",
        cwd=cwd,
        env=environment(),
        capture_output=True,
        text=True,
    )
    return finished.returncode, finished.stdout, finished.stderr


@pytest.mark.parametrize(
    "program",
    [
        ["show.py"],
        ["show.py", "exit", "--profile", "-m", "--", "-h", "--v", "--js", "a b", ""],
        ["-m", "show", "--", "--trace", "exit"],
        ["-m", "show"],
        ["-m", "no_such_module"],
    ],
    ids=" ".join,
)
def test_arguments_stdin_status_and_tracebacks_are_pythons(program, tmp_path):
    (tmp_path / "show.py").write_text(SHOW_ITSELF)
    expected = outcome(*program, cwd=tmp_path)
    assert expected[0] in (1, 7)
    assert outcome(*RUN, *program, cwd=tmp_path) == expected


def test_a_signal_reaches_the_script_itself(tmp_path):
    script = tmp_path / "wait.py"
    script.write_text("import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(60)\n")
    with subprocess.Popen(
        [sys.executable, *RUN, script], stdout=subprocess.PIPE, env=environment()
    ) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "name a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["python", "a.py"], "Leave out `python`"),
        (["torchrun", "a.py"], "-m torch.distributed.run"),
        (["--json", "a.py", "a.py"], "would overwrite"),
        (["--trace", "nowhere/t.json", "a.py"], "cannot write"),
        (["--json", "x.json", "--trace", "./x.json", "a.py"], "same file"),
    ],
)
def test_a_wrong_call_is_told_what_to_do(arguments, advice, tmp_path):
    (tmp_path / "a.py").write_text("print('ran')")
    finished = run(*RUN, *arguments, cwd=tmp_path, status=2)
    assert advice in finished.stderr
    assert "Traceback" not in finished.stderr
    assert (finished.stdout, (tmp_path / "a.py").read_text()) == ("", "print('ran')")


@pytest.mark.parametrize("device", ["mps", pytest.param("mlu,devices=2", marks=pytest.mark.slow)])
def test_a_launchers_children_are_redirected_and_profiled(device, tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    script = Path(__file__).with_name("two_ranks.py")
    finished = run(*RUN, "--json", "p.json", *launcher, script, simulate=device, cwd=tmp_path)
    assert finished.stderr.count("hf-anydevice profile") == 2
    steps = {file.name: json.loads(file.read_text())["steps"] for file in tmp_path.iterdir()}
    assert steps == {"p.rank0.json": 3, "p.rank1.json": 3}
