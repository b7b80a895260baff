import dataclasses

import pytest

from hf_anydevice._installer import Conda, UvPip

WORKING = {"backend": "mps", "device": "mps", "device_name": "Apple M2"}
HIGH, LOW = "PYTORCH_MPS_HIGH_WATERMARK_RATIO", "PYTORCH_MPS_LOW_WATERMARK_RATIO"


@pytest.fixture
def mac(computer):
    computer.become_mac()
    computer.install_torch("2.13.0")
    return computer


def test_a_healthy_mac_gets_no_complaint(mac):
    assert mac.complaints(**WORKING) == []
    assert mac.report(**WORKING).facts["system"] == "macOS 15.3.1, arm64"


def test_rosetta_is_told_from_an_intel_mac(computer):
    computer.become_mac(processor="x86_64", rosetta=True)
    computer.install_torch("2.2.2")
    assert computer.complaints(**WORKING) == ["problem rosetta"]
    assert "arch -arm64" in computer.finding("rosetta").commands[0]


def test_an_intel_mac_has_nothing_to_mend(computer):
    computer.become_mac(processor="x86_64")
    computer.install_torch("2.2.2")
    assert computer.complaints() == ["warning intel-mac"]


@pytest.mark.parametrize(
    ("macos", "torch", "level", "command"),
    [
        ("14.7.1", "2.15.0", "problem", 'python -m pip install "torch==2.14.*"'),
        ("14.7.1", "2.16.0", "problem", 'python -m pip install "torch==2.14.*"'),
        ("13.7.4", "2.11.0", "problem", 'python -m pip install "torch==2.8.*"'),
        ("13.7.4", "2.9.0", "problem", 'python -m pip install "torch==2.8.*"'),
        ("13.7.4", "2.8.0", "warning", None),
        ("12.7.6", "2.5.1", "problem", "softwareupdate --list-full-installers"),
    ],
)
def test_an_old_macos(computer, macos, torch, level, command):
    computer.become_mac(macos)
    computer.install_torch(torch)
    finding = computer.finding("macos", backend="mps")
    assert (finding.level, finding.commands) == (level, (command,) if command else ())


@pytest.mark.parametrize(("macos", "torch"), [("14.0", "2.14.1"), ("15.0", "2.16.0"), ("26.1", "2.13.0")])
def test_a_recent_macos(computer, macos, torch):
    computer.become_mac(macos)
    computer.install_torch(torch)
    assert computer.complaints(**WORKING) == []


def test_macos_13_without_torch_is_sent_to_the_last_release_that_serves_it(computer):
    computer.become_mac("13.6")
    assert computer.finding("torch").commands == ('python -m pip install "torch==2.8.*"',)


def test_a_torch_built_without_mps(mac):
    assert mac.complaints() == ["problem wheel"]


@pytest.mark.parametrize(
    ("variables", "level", "command"),
    [
        ({HIGH: "0.7"}, "problem", f"export {LOW}=0.56"),
        ({HIGH: "1.0", LOW: "1.2"}, "problem", f"export {LOW}=0.8"),
        ({HIGH: "2.5"}, "problem", f"unset {HIGH}"),
        ({LOW: "half"}, "problem", f"unset {LOW}"),
        ({HIGH: "0.0"}, "warning", f"unset {HIGH}"),
    ],
)
def test_bad_watermarks(mac, variables, level, command):
    for name, value in variables.items():
        mac.set(name, value)
    finding = mac.finding("mps-memory", **WORKING)
    assert (finding.level, finding.commands) == (level, (command,))


def test_good_watermarks_and_a_fallback_that_is_off(mac):
    mac.set(HIGH, "0.7")
    mac.set(LOW, "0.56")
    mac.set("PYTORCH_ENABLE_MPS_FALLBACK", "0")
    assert mac.complaints(**WORKING) == []


def test_false_does_not_turn_the_fallback_off(mac):
    mac.set("PYTORCH_ENABLE_MPS_FALLBACK", "false")
    assert "takes for on" in mac.finding("mps-fallback", **WORKING).message


@pytest.mark.parametrize(
    ("installer", "words"), [(Conda(), "--platform osx-arm64"), (UvPip(), "macos-aarch64")]
)
def test_the_way_out_of_rosetta_uses_the_tool_at_hand(computer, installer, words):
    computer.become_mac(processor="x86_64", rosetta=True)
    computer.machine = dataclasses.replace(computer.machine, installer=installer)
    assert words in computer.finding("rosetta").commands[0]
