import os

import pytest

RX_7900, RX_7600, RX_6800, RX_6700, RX_5700, MI210, RAPHAEL, RADEON_780M, STRIX_POINT = (
    110000, 110002, 100300, 100301, 100100, 90010, 100306, 110003, 110500,
)  # fmt: skip
WHEEL = ["gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1201"]
OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
NO_CARD = {"backend": "rocm", "device": "", "failures": {"opening the device": "No HIP GPUs are available"}}
NO_CODE = {"failures": {"computing": "AcceleratorError: CUDA error: device kernel image is invalid"}}


def sees(*targets):
    return {"backend": "rocm", "device": "cuda", "targets": list(targets), "built_targets": WHEEL}


@pytest.fixture
def rocm(computer):
    computer.install_torch("2.13.0+rocm7.2", hip="7.2.26015")
    return computer


def test_a_healthy_machine_gets_no_complaint(rocm):
    rocm.add_amd_cards(MI210, MI210)
    assert rocm.complaints(**sees("gfx90a", "gfx90a")) == []
    assert rocm.report().facts["AMD cards"] == "gfx90a, gfx90a"


@pytest.mark.parametrize(
    ("version", "cuda", "kind"), [("2.13.0+cu130", "13.0", "CUDA"), ("2.13.0+cpu", None, "CPU")]
)
def test_the_wrong_wheel(computer, version, cuda, kind):
    computer.add_amd_cards(RX_7900)
    computer.install_torch(version, cuda=cuda)
    finding = computer.finding("wheel")
    assert f"the {kind} build" in finding.message
    assert finding.commands[-1].endswith('"torch[device-gfx1100]"')


def test_without_torch_the_command_names_the_discrete_card(computer):
    computer.add_amd_cards(RAPHAEL, RX_6700)
    assert computer.finding("torch").commands[0].endswith('"torch[device-gfx1031]"')


@pytest.mark.parametrize("trial", [{}, {"device": "cuda"}])
def test_a_ryzen_beside_an_nvidia_card_is_left_alone(computer, trial):
    computer.add_amd_cards(RAPHAEL)
    computer.plug_in("0x10de")
    computer.install_torch("2.13.0+cu130", cuda="13.0")
    assert computer.complaints(**trial) == []


def test_an_amd_sound_chip_is_no_gpu(computer):
    computer.plug_in("0x1002", kind="0x040300")
    computer.install_torch("2.13.0+cpu")
    assert computer.complaints() == []


def test_no_driver(rocm):
    rocm.plug_in("0x1002")
    assert rocm.finding("amd-driver", **NO_CARD).commands[0] == "sudo modprobe amdgpu"


def test_a_rocm_wheel_and_no_card(rocm):
    assert "no AMD GPU was found" in rocm.finding("amd-driver", **NO_CARD).message


@pytest.mark.parametrize("withheld", ["/dev/kfd", "/dev/dri/renderD128"])
def test_a_container_without_the_devices(rocm, withheld):
    rocm.add_amd_cards(RX_7900)
    rocm.remove(withheld)
    rocm.write("/.dockerenv")
    assert "--device /dev/kfd --device /dev/dri" in rocm.finding("amd-driver", **NO_CARD).commands[0]


@pytest.mark.parametrize("closed", ["/dev/kfd", "/dev/dri/renderD128"])
def test_no_permission_names_the_owning_group(rocm, closed):
    rocm.add_amd_cards(RX_7900)
    rocm.write(closed, mode=0o660)
    finding = rocm.finding("amd-permission", **NO_CARD)
    assert closed in finding.message
    assert finding.commands == ('sudo usermod -aG render "$USER"',)


def test_in_a_container_the_group_goes_by_number(rocm):
    rocm.add_amd_cards(RX_7900)
    rocm.write("/dev/kfd", mode=0o660)
    rocm.write("/run/.containerenv")
    assert f"--group-add {os.getegid()} " in rocm.finding("amd-permission", **NO_CARD).commands[0]


def test_joining_a_group_is_no_help_if_the_group_may_not_either(rocm):
    rocm.add_amd_cards(RX_7900)
    rocm.write("/dev/kfd", mode=0o600)
    assert "sudo chmod g+rw /dev/kfd" in rocm.finding("amd-permission", **NO_CARD).commands


def test_a_card_without_its_render_file_does_not_count(rocm):
    rocm.add_amd_cards(RX_7900, RAPHAEL, RX_7900)
    rocm.remove("/dev/dri/renderD128")
    assert "renderD128" in rocm.finding("amd-hidden").message
    assert rocm.finding("amd-integrated").commands == ("export HIP_VISIBLE_DEVICES=1",)


@pytest.mark.parametrize("value", ["", "-1", "1", "one"])
@pytest.mark.parametrize(
    "name", ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"]
)
def test_a_variable_hides_the_only_card(rocm, name, value):
    rocm.add_amd_cards(RX_7900)
    rocm.set(name, value)
    assert rocm.finding("amd-hidden", **NO_CARD).commands == (f"unset {name}",)


def test_hip_counts_among_the_cards_that_rocr_leaves(rocm):
    rocm.add_amd_cards(RX_7900, RX_7900)
    rocm.set("ROCR_VISIBLE_DEVICES", "1")
    rocm.set("HIP_VISIBLE_DEVICES", "1")
    assert rocm.finding("amd-hidden", **NO_CARD).commands == (
        "unset ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES",
    )


@pytest.mark.parametrize(
    ("cards", "level", "shown"),
    [((RAPHAEL, RX_7900, RX_7900), "problem", "1,2"), ((RX_7900, RAPHAEL), "warning", "0")],
)
def test_an_integrated_gpu_beside_a_card(rocm, cards, level, shown):
    rocm.add_amd_cards(*cards)
    finding = rocm.finding("amd-integrated")
    assert (finding.level, finding.commands) == (level, (f"export HIP_VISIBLE_DEVICES={shown}",))
    rocm.set("HIP_VISIBLE_DEVICES", shown)
    assert rocm.complaints(**sees("gfx1100")) == []


def test_a_card_may_be_chosen_by_its_identifier(rocm):
    rocm.add_amd_cards(RAPHAEL, RX_7900)
    rocm.set("ROCR_VISIBLE_DEVICES", "GPU-000000000000ab02")
    assert rocm.complaints(backend="rocm") == []


def test_node_ten_comes_after_node_two(rocm):
    rocm.add_amd_cards(*[RX_7900] * 9, RAPHAEL)
    assert rocm.finding("amd-integrated").commands == ("export HIP_VISIBLE_DEVICES=0,1,2,3,4,5,6,7,8",)


def test_a_target_that_the_wheel_lacks(rocm):
    rocm.add_amd_cards(RX_6700)
    assert rocm.finding("gfx-target", **sees("gfx1031"), **NO_CODE).commands[-1].endswith('[device-gfx1031]"')


def test_a_second_card_that_the_wheel_lacks(rocm):
    rocm.add_amd_cards(RX_7900, RX_5700)
    assert (
        rocm.finding("gfx-target", **sees("gfx1100", "gfx1010"))
        .commands[-1]
        .endswith('gfx1100,device-gfx1010]"')
    )


def test_the_card_itself_is_believed_before_the_list(rocm):
    rocm.add_amd_cards(RX_6700)
    assert rocm.complaints(**sees("gfx1031")) == []
    rocm.add_amd_cards(RX_7900)
    assert "problem gfx-target" in rocm.complaints(**sees("gfx1100"), **NO_CODE)


def test_a_kernel_too_old_to_name_the_target(rocm):
    rocm.add_amd_cards(0)
    rocm.set(OVERRIDE, "10.3.0")
    assert rocm.complaints(**sees("gfx1030")) == []


@pytest.mark.parametrize(
    ("card", "value", "level", "words"),
    [
        (RX_6700, "10.3.0", "ok", "known to work"),
        (RAPHAEL, "10.3.0", "warning", "not known to be safe"),
        (STRIX_POINT, "11.0.0", "warning", "not known to be safe"),
        (RX_6800, "10.3.0", "warning", "does nothing"),
        (RX_7600, "11.0.0", "problem", "fewer registers"),
        (RADEON_780M, "11.0.1", "problem", "fewer registers"),
        (RX_5700, "10.3.0", "problem", "another instruction set"),
        (RX_7900, "10.3.0", "problem", "another instruction set"),
        (110001, "11.0.0", "problem", "has code for gfx1101 itself"),
        (RX_7900, "", "problem", "set but empty"),
        (RX_6700, "gfx1030", "problem", "three numbers"),
        (RX_6700, "10.3", "problem", "three numbers"),
    ],
)
def test_an_override(rocm, card, value, level, words):
    rocm.add_amd_cards(card)
    rocm.set(OVERRIDE, value)
    finding = rocm.finding("gfx-override", **sees("gfx1030"))
    assert finding.level == level
    assert words in finding.message
    assert finding.commands == (() if level == "ok" else (f"unset {OVERRIDE}",))


def test_an_override_reaches_every_card_unless_it_names_a_node(rocm, monkeypatch):
    rocm.add_amd_cards(RX_7900, RX_6700)
    rocm.set(OVERRIDE, "10.3.0")
    assert rocm.complaints(**sees("gfx1030", "gfx1030")) == ["problem gfx-override"]
    monkeypatch.delenv(OVERRIDE)
    rocm.set(f"{OVERRIDE}_2", "10.3.0")
    assert rocm.complaints(**sees("gfx1100", "gfx1030")) == []


def test_under_wsl_there_is_no_kfd_and_that_is_well(rocm):
    rocm.write("/dev/dxg")
    assert rocm.complaints(**sees("gfx1100")) == []
    assert "normal" in rocm.finding("wsl", **sees("gfx1100")).message


def test_what_wsl_needs(rocm):
    rocm.write("/dev/dxg")
    assert rocm.complaints(**NO_CARD) == ["problem wsl", "problem wsl", "problem device"]
    rocm.write("/opt/rocm-7.2.1/lib/librocdxg.so")
    assert rocm.finding("wsl", **NO_CARD).commands == ("export HSA_ENABLE_DXG_DETECTION=1",)
    rocm.set("HSA_ENABLE_DXG_DETECTION", "1")
    assert rocm.complaints(**NO_CARD) == ["problem device"]


def test_wsl_with_another_torch_is_only_a_hint(computer):
    computer.write("/dev/dxg")
    computer.install_torch("2.13.0+cu130", cuda="13.0")
    assert computer.complaints() == ["warning wsl"]
    computer.write("/usr/lib/wsl/lib/libcuda.so.1")
    assert computer.complaints() == []
