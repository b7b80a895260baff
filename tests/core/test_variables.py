"""The environment variables, as people type them."""

import json

import pytest

from interpreters import run, run_code

VARIABLES = ["HF_ANYDEVICE", *(f"HF_ANYDEVICE_{name}" for name in ("SKIP", "DEVICE", "REDIRECT", "SIMULATE"))]
STATE = """
    import torch.utils.checkpoint, hf_anydevice
    states = {status.name: status.state for status in hf_anydevice.status()}
    print(states["checkpoint-rng"], hf_anydevice.device())
"""


def notices(finished):
    return [line for line in finished.stderr.splitlines() if "is simulated" not in line]


@pytest.mark.parametrize(
    "value", ["", " ", "nonsense", "mps,memory=", "=,=,", "\udcff", "1", "mlu", "x" * 50_000]
)
def test_no_value_disturbs_a_program_without_torch(value):
    finished = run("-W", "error", "-c", "print('ran')", **dict.fromkeys(VARIABLES, value))
    assert (finished.stdout, finished.stderr) == ("ran\n", "")


def test_start_up_loads_three_small_modules_and_status_does_not_import_torch():
    code = """
        import sys
        print(sorted(name for name in sys.modules if "anydevice" in name))
        import hf_anydevice
        print({str(status.state) for status in hf_anydevice.status()}, "torch" in sys.modules)
    """
    loaded = ["hf_anydevice", "hf_anydevice._boot", "hf_anydevice._libraries"]
    assert run_code(code).stdout == f"{loaded}\n{{'waiting'}} False\n"


@pytest.mark.parametrize(
    ("variables", "state"),
    [
        ({"HF_ANYDEVICE_DEVICE": " MPS\r", "HF_ANYDEVICE": " On"}, "applied"),
        ({"HF_ANYDEVICE": " False "}, "skipped"),
        ({"HF_ANYDEVICE_SKIP": " Pinned-Memory , CHECKPOINT_RNG,"}, "skipped"),
    ],
)
def test_case_and_spaces_do_not_matter(variables, state):
    finished = run_code(STATE, simulate=" MPS , Memory = 256 MiB", **variables)
    assert (finished.stdout, notices(finished)) == (f"{state} mps\n", [])


@pytest.mark.parametrize(
    ("variable", "value", "listed"),
    [
        ("HF_ANYDEVICE_SKIP", "checkpoint", "checkpoint-rng"),
        ("HF_ANYDEVICE_DEVICE", "metal", "mlu, mps, ocl, rocm, vulkan"),
        ("HF_ANYDEVICE_DEVICE", "rocm", "hf-anydevice doctor"),
        ("HF_ANYDEVICE", "maybe", "1 or 0"),
    ],
)
def test_a_wrong_name_gives_one_message_and_the_fixes_go_on(variable, value, listed):
    finished = run_code(STATE, simulate="mps", **{variable: value})
    [notice] = notices(finished)
    assert variable in notice
    assert listed in notice
    assert finished.stdout == "applied mps\n"


def test_a_wrong_profile_stops_at_import_torch_without_a_traceback():
    finished = run_code("print('before'); import torch; print('after')", simulate="metal", status=2)
    [message] = finished.stderr.splitlines()
    assert all(profile in message for profile in ("mps", "rocm", "mlu"))
    assert finished.stdout == "before\n"


def test_the_backends_can_be_the_first_to_import_torch():
    finished = run_code("import hf_anydevice.backends" + STATE.replace("\n    ", "\n"), simulate="mps")
    assert (finished.stdout, notices(finished)) == ("applied mps\n", [])


def test_the_fixes_command_prints_json_with_the_libraries_imported():
    statuses = json.loads(run("-m", "hf_anydevice.cli", "fixes", "--json", simulate="mps").stdout)
    states = {status["name"]: status["state"] for status in statuses}
    assert (states["trainer-resume-rng"], states["cpu-affinity"]) == ("applied", "not needed")
    assert all(status["reason"] for status in statuses)
    assert "waiting" not in states.values()


@pytest.mark.parametrize("variable", ["HF_ANYDEVICE_SKIP", "HF_ANYDEVICE_DEVICE"])
def test_the_fixes_command_refuses_a_wrong_name(variable):
    finished = run("-m", "hf_anydevice.cli", "fixes", status=2, **{variable: "nonsense"})
    [message] = finished.stderr.splitlines()
    assert "nonsense" in message
