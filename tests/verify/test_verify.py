"""`run --verify`, `verify()` and HF_ANYDEVICE_ON_CPU: on planted faults, and on torchvulkan's real ones."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from anydevice_conformance import results
from interpreters import environment, run, run_code

HERE = Path(__file__).parent
VERIFY = "-m", "hf_anydevice.cli", "run", "--verify"
# What is planted, with the module that is to be named and whether the call is in the backward pass.
PLANTED = {
    "gelu:nan": ("blocks.0.2 (GELU)", False),
    "addmm:row": ("blocks.0.1 (Linear)", False),
    "native_layer_norm:row@float16": ("blocks.0.0 (LayerNorm)", False),
    "_log_softmax:scaled@bfloat16": ("", False),
    "mm:row:100": ("head (Linear)", False),
    "gelu_backward:scaled": ("blocks.2.2 (GELU)", True),
    "embedding_dense_backward:row": ("embed (Embedding)", True),
    "tanh:scaled": ("Model", False),  # which is given zeros at first
    "addcdiv_:unwritten": ("", False),
    "add:unwritten": ("", False),
    "normal_:unwritten": ("", False),
}
SOUND = ["mm:row:200", "@float32", "@float16", "@bfloat16"]
WEIGHTED_LOSS = """\
import torch, hf_anydevice
device = hf_anydevice.device()
labels, counts = torch.tensor([0, 2, 1, 2]).to(device), torch.tensor([1, 5, 2, 9]).to(device)
logits = torch.arange(12.0).sin().view(4, 3).to(device).requires_grad_()
losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
weights = (labels == 2) + 1
(losses * weights / counts.clamp(min=2.5)).sum().backward()
print([round(value, 4) for value in logits.grad.flatten().tolist()])
"""


@pytest.fixture(scope="module")
def blamed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    return json.loads(run(HERE / "planted.py", *PLANTED, *SOUND, simulate="mps", cwd=folder).stdout)


@pytest.mark.parametrize("planted", PLANTED)
def test_a_planted_fault_is_blamed_on_its_operator_and_on_no_other(blamed, planted):
    [fault] = blamed[planted]
    assert fault["operator"] == planted.partition(":")[0]
    assert (fault["module"], fault["is_backward"]) == PLANTED[planted]
    assert Path(fault["file"]).name == "planted.py"
    if fault["module"].startswith(("blocks", "embed")):
        assert "the blocks' line" in Path(fault["file"]).read_text().splitlines()[fault["line"] - 1]
    assert fault["status"] == 1, "its script does not show it"


@pytest.mark.parametrize("planted", SOUND)
def test_sound_calls_are_not_blamed(blamed, planted):
    assert blamed[planted] == []


@pytest.mark.parametrize(
    ("device", "chosen"),
    [
        ("rocm", "not slow"),
        *(pytest.param(device, "", marks=pytest.mark.slow) for device in ("mps", "mps,m1=1", "mlu")),
    ],
)
def test_on_a_device(device, chosen):
    options = "-q", "--tb=short", "-p", "no:cacheprovider", "-m", chosen
    run("-m", "pytest", *options, HERE / "on_device.py", simulate=f"{device},corrupt=cumsum:scaled:100")


def test_both_faults_of_torchvulkan_are_found_and_the_printed_line_mends_them(vulkan, tmp_path):
    (tmp_path / "loss.py").write_text(WEIGHTED_LOSS)
    stock = {"cwd": tmp_path, "HF_ANYDEVICE": "0", **vulkan}
    right = run("loss.py", cwd=tmp_path).stdout
    found = run(*VERIFY, "loss.py", status=1, **stock)
    assert found.stdout != right
    assert "1. add  loss.py:6" in found.stderr
    assert "2. clamp  loss.py:7" in found.stderr
    assert "Erratum(" not in found.stderr, "the table has both"
    variable, _, value = found.stderr.split()[-1].partition("=")
    assert run(*VERIFY, "loss.py", **stock, **{variable: value}).stdout == right
    assert "The CPU has" in run("wrong_add.py", status=1, cwd=tmp_path).stdout
    assert run("loss.py", cwd=tmp_path, **vulkan).stdout == right, "the fixes do not mend it"


def test_the_rounding_beside_a_transforms_peak_is_no_fault(vulkan, tmp_path):
    code = (
        "import torch, hf_anydevice; torch.fft.irfft(torch.ones(20, 961).cfloat().to(hf_anydevice.device()))"
    )
    (tmp_path / "peak.py").write_text(code)
    assert "no wrong operators" in run(*VERIFY, "peak.py", cwd=tmp_path, **vulkan).stderr


def test_a_fault_in_a_child_counts_and_the_script_keeps_its_own_status(tmp_path):
    (tmp_path / "parent.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'import torch; torch.ones(3).cuda().exp()'], check=True)\n"
    )
    finished = run(*VERIFY, "parent.py", simulate="mps,corrupt=exp", cwd=tmp_path, status=1)
    assert "1 wrong operator on simulated mps" in finished.stderr
    assert 'mends=[Mend("exp", always)]' in finished.stderr, "the start of a row is missing"
    (tmp_path / "parent.py").write_text("raise SystemExit(7)")
    run(*VERIFY, "parent.py", cwd=tmp_path, status=7)


def test_a_signal_to_the_command_reaches_the_script(tmp_path):
    (tmp_path / "wait.py").write_text("import time\ntime.sleep(1)\nprint(flush=True)\ntime.sleep(60)")
    command = [sys.executable, *VERIFY, "wait.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM


def test_nothing_is_imported_unless_it_is_asked_for():
    code = "import sys, torch; assert not [name for name in sys.modules if 'hf_anydevice.diagnose' in name]"
    run_code(code, simulate="mps")


def doctor(**settings):
    printed = run("-m", "hf_anydevice.cli", "doctor", "--json", status=1, HF_ANYDEVICE="0", **settings).stdout
    return {finding["check"]: finding for finding in json.loads(printed)["findings"]}


@pytest.mark.slow
def test_doctor_tells_of_a_wrong_operator_name():
    assert "The nearest are: cumsum" in doctor(HF_ANYDEVICE_ON_CPU="cumsun")["variable"]["message"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("device", ["vulkan", "mps"])
def test_no_architecture_raises_a_false_alarm(request, device, tmp_path):
    machine = request.getfixturevalue("vulkan") if device == "vulkan" else {"simulate": device}
    run(HERE / "architectures.py", "outcomes.json", cwd=tmp_path, **machine)
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    for dtype in ("float32", "float16", "bfloat16"):
        ran = {name: each[dtype] for name, each in outcomes.items() if "checked" in each[dtype]}
        assert len(ran) >= 50
        assert {name: each for name, each in ran.items() if each["faults"] or not each["same_bits"]} == {}


@pytest.mark.slow
def test_the_suite_kernels_fails_on_a_faulty_device_and_shows_what_the_fixes_mend(tmp_path):
    command = "-m", "hf_anydevice.cli", "conformance", "run", "--suite=kernels", "--out", tmp_path
    run(*command, "--simulate=mps,m1=1,corrupt=erf:nan", "-k", "reported or erf", status=1)
    [result] = map(results.read, tmp_path.glob("*.json"))
    mended = [test.id for test in result.tests if "kernel-errata" in test.mended_by]
    assert any("long-batched-product" in name for name in mended)
    assert result.verdicts()[results.Verdict.FAILURE] == 1
