import shutil

import pytest

CPU_INDEX = "--index-url https://download.pytorch.org/whl/cpu"


@pytest.fixture
def server(computer):
    """Set up as Cambricon's README says."""
    computer.plug_in("0xcabc", kind="0x120000")
    for name in ("ctl", "dev0", "dev1", "ipcm0"):
        computer.write(f"/dev/cambricon_{name}")
    computer.write("/usr/local/neuware/lib64/libcnrt.so")
    computer.set("NEUWARE_HOME", "/usr/local/neuware/")
    computer.set("LD_LIBRARY_PATH", "/opt/other/lib:/usr/local/neuware/lib64/")
    computer.install_torch("2.4.0+cpu")
    computer.install("torch_mlu", "1.22.0+torch2.4.0")
    return computer


def test_a_healthy_server_gets_no_complaint(server):
    server.set("MLU_VISIBLE_DEVICES", "1")
    assert server.complaints() == []


def test_no_plugin(server):
    for folder in list(server.root.rglob("torch_mlu*")):
        shutil.rmtree(folder)
    assert server.complaints() == ["problem mlu-plugin"]


def test_a_plugin_for_another_torch(server):
    server.install_torch("2.13.0+cpu")
    assert server.finding("plugin-torch").commands == (f'python -m pip install {CPU_INDEX} "torch==2.4.0"',)


def test_a_cuda_wheel_beneath_the_plugin(server):
    server.install_torch("2.4.0+cu121", cuda="12.1")
    assert server.finding("wheel").commands[-1].endswith(f'{CPU_INDEX} "torch==2.4.0"')


def test_without_torch_the_plugin_says_which(computer):
    computer.install("torch_mlu", "1.22.0+torch2.4.0")
    assert computer.finding("torch").commands[0].endswith(f'{CPU_INDEX} "torch==2.4.0"')


@pytest.mark.parametrize(("home", "words"), [("", "is not set"), ("/opt/neuware", "holds no lib64")])
def test_a_wrong_neuware_home(server, home, words):
    server.set("NEUWARE_HOME", home)
    finding = server.finding("mlu-toolkit")
    assert words in finding.message
    assert "CNToolkit" not in finding.message
    assert finding.commands[0] == "export NEUWARE_HOME=/usr/local/neuware"


def test_no_toolkit(server):
    server.remove("/usr/local/neuware/lib64/libcnrt.so")
    assert "CNToolkit" in server.finding("mlu-toolkit").message


def test_a_toolkit_that_the_linker_cannot_find(server):
    server.set("LD_LIBRARY_PATH", "/opt/other/lib")
    assert server.finding("mlu-toolkit").commands[0].startswith('export LD_LIBRARY_PATH="$NEUWARE_HOME/lib64')
    assert server.complaints(backend="mlu", device="mlu") == []


def test_no_driver_and_a_container_without_the_devices(server):
    server.remove("/dev/cambricon_ctl")
    assert server.finding("mlu-driver").commands == ("cnmon",)
    server.write("/.dockerenv")
    assert "--device /dev/cambricon_ctl" in server.finding("mlu-driver").commands[0]


def test_no_permission(server):
    server.write("/dev/cambricon_dev1", mode=0o660)
    assert "/dev/cambricon_dev1" in server.finding("mlu-permission").message


def test_the_first_visibility_variable_decides(server):
    server.set("CUDA_VISIBLE_DEVICES", "")
    assert server.finding("mlu-hidden").commands == ("unset CUDA_VISIBLE_DEVICES",)
    server.set("MLU_VISIBLE_DEVICES", "0")
    assert server.complaints() == []
    server.set("CN_VISIBLE_DEVICES", "2")
    assert server.finding("mlu-hidden").commands == ("unset CN_VISIBLE_DEVICES",)
