"""`hf-anydevice run --profile`, from the command line, and each cause of slowness on simulated devices."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from interpreters import environment, heed_ctrl_c, run

HERE = Path(__file__).parent
PROFILE = "-m", "hf_anydevice.cli", "run", "--profile"
LOOP = """\
import sys, time, torch
layer = torch.nn.Linear(256, 256).cuda()
for batch in list(torch.utils.data.DataLoader(range(2), num_workers=1)) * 10:
    layer(torch.ones(128, 256).cuda()).sum().item()
print("done", flush=True)
"""


# On the second device, only what each runtime does in its own way.
@pytest.mark.parametrize(
    ("device", "chosen"), [("mps", ""), ("mlu", "fallback or unfused or full or explicit")]
)
def test_causes(device, chosen):
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "-k", chosen
    run(
        "-m",
        "pytest",
        *options,
        HERE / "causes.py",
        simulate=f"{device},memory=256MiB",
        HF_ANYDEVICE_REDIRECT="1",
    )


def test_report_json_and_trace_after_an_exception(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP + "import os; os.chdir('/'); raise KeyError('late')\n")
    files = "--json", "report.json", "--trace", "trace.json"
    finished = run(*PROFILE, *files, "loop.py", simulate="rocm", cwd=tmp_path, status=1)
    assert finished.stdout == "done\n"
    assert finished.stderr.count("hf-anydevice profile") == 1  # and none from the DataLoader's worker
    report = finished.stderr.partition("KeyError: 'late'")[2]
    assert "on simulated rocm, whose times mean nothing" in report
    assert "loop.py:4" in report

    def without_times(document):
        (finding,) = document["findings"]
        finding.update(file=Path(finding["file"]).name, seconds=type(finding["seconds"]))
        return {
            **document,
            "seconds": type(document["seconds"]),
            "peak_memory": type(document["peak_memory"]),
        }

    written, sample = (
        json.loads(file.read_text()) for file in (tmp_path / "report.json", HERE / "report.json")
    )
    assert without_times(written) == without_times(sample)

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event["name"] for event in events if event["ph"] == "X" and event["dur"] >= 0]
    assert (spans.count("linear"), spans.count("waiting for data")) == (20, 2)
    assert {event["ph"] for event in events} == {"X", "i", "C"}


def test_report_after_ctrl_c(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP + "time.sleep(60)\n")
    with subprocess.Popen(
        [sys.executable, *PROFILE, "loop.py"],
        cwd=tmp_path,
        env=environment("mps"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed_ctrl_c,
    ) as process:
        assert process.stdout.readline() == "done\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == -signal.SIGINT
    assert "1. host-sync  loop.py:4" in errors.partition("KeyboardInterrupt")[2]


def test_clean_work_with_transformers_gets_no_finding(tmp_path):
    finished = run(*PROFILE, HERE / "clean_script.py", simulate="mps", cwd=tmp_path)
    assert "\nNo findings.\n" in finished.stderr, finished.stderr
    assert "could not be applied" not in finished.stderr
    assert "leaves out" not in finished.stderr


def test_trainer_s_filter_is_named_with_its_switch(tmp_path):
    run(*PROFILE, "--json", "report.json", HERE / "clean_script.py", "--filter", simulate="mps", cwd=tmp_path)
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (finding["kind"], finding["count"]) == ("host-sync", 2 * 14)
    assert "logging_nan_inf_filter=False" in finding["remedy"]
