"""Which backend is found, and what a user who names a wrong one is told."""

import re

import pytest

from interpreters import run_code

# A plug-in that registers its name and module, as any does. It has no kernels.
PLUGIN = """
import types, torch
torch.utils.rename_privateuse1_backend("{0}")
module = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: len(names))
module.get_device_name = lambda card: names[card]
names = {1}
torch._register_device_module("{0}", module)
"""


def notices(finished):
    return [line for line in finished.stderr.splitlines() if line.startswith("hf-anydevice:")]


def test_a_named_plugin_is_imported_without_starting_its_driver(vulkan):
    finished = run_code(
        """
        import torchvulkan  # before torch, so it is still running when the backend is first looked for
        import torch, hf_anydevice
        from hf_anydevice import backends

        backend = backends.current()
        assert {fix.name: fix.state for fix in hf_anydevice.status()}["plugin-integer-histogram"] == "applied"
        assert not torchvulkan.is_initialized()
        assert backend is backends.current()
        assert hf_anydevice.device() == torch.device("vulkan", 0)
        assert backend.description() == torchvulkan.get_device_name()
        try:
            torch.empty(2**42, device="vulkan")
        except RuntimeError as error:
            print(backend.is_out_of_memory(error))
        """,
        HF_ANYDEVICE_DEVICE=" Vulkan ",
    )
    assert (finished.stdout, notices(finished)) == ("True\n", [])


def test_an_nvidia_card_gets_no_fix():
    code = """
        import hf_anydevice
        hf_anydevice.deactivate()
        import torch
        from hf_anydevice import backends
        torch.version.hip = backends._found_for = None  # the simulated card now passes for NVIDIA's
        hf_anydevice.activate()
        print(hf_anydevice.device().type, {str(status.state) for status in hf_anydevice.status()})
    """
    assert run_code(code, simulate="rocm").stdout == "cuda {'not needed'}\n"


def test_an_idle_plugin_takes_nothing_from_an_nvidia_card(vulkan, tmp_path):
    code = """
        import torch
        torch.version.hip = None  # the simulated card now passes for NVIDIA's
        import torchvulkan, accelerate
        from hf_anydevice import backends

        accelerator = accelerate.Accelerator()
        accelerator.save_state("state")
        first = torch.rand(8, device="cuda").cpu()
        accelerator.load_state("state")
        assert torch.equal(torch.rand(8, device="cuda").cpu(), first)
        assert backends.current().name == "vulkan" and not backends.current().owns(0)
    """
    run_code(code, simulate="rocm", cwd=tmp_path)


def test_a_software_renderer_is_not_chosen_unasked(vulkan):
    finished = run_code("""
        import sys, accelerate, torch, hf_anydevice

        assert "torchvulkan" not in sys.modules
        import torchvulkan

        if not torchvulkan.get_device_name().startswith("llvmpipe"):
            sys.exit(print("a GPU"))
        accelerator = accelerate.Accelerator()
        accelerator.free_memory()
        print(hf_anydevice.device(), accelerator.device, list(accelerate.utils.get_max_memory()))
        print(torch.histc(torch.ones(3, dtype=torch.int32, device="vulkan"), 1, 0, 2).item())
        """)
    if finished.stdout == "a GPU\n":
        pytest.skip("this machine's Vulkan device is a GPU")
    assert finished.stdout == "cpu cpu ['cpu']\n3\n"


def test_an_unknown_plugin_is_served_on_its_hardware_cards(tmp_path):
    (tmp_path / "torch_acme.py").write_text(PLUGIN.format("acme", ["llvmpipe (LLVM 15)", "A1", "A2"]))
    finished = run_code(
        """
        import os, torch, hf_anydevice
        from hf_anydevice import backends

        assert backends.current() is None
        import torch_acme

        own = dict(vars(torch.acme))
        print(backends.current().name, backends.current().cards, hf_anydevice.device())
        assert torch.acme.get_amp_supported_dtype() == []
        hf_anydevice.deactivate()
        assert sorted(vars(torch.acme)) == ["device_count", "get_device_name", "is_available"]
        assert all(own[name] is function for name, function in vars(torch.acme).items())

        for choice in ("acme:2", "acme:3", "acme:x", "vulkan"):
            os.environ["HF_ANYDEVICE_DEVICE"] = choice
            print(hf_anydevice.device())
        """,
        cwd=tmp_path,
    )
    assert finished.stdout.splitlines()[:3] == ["acme [1, 2] acme:1", "acme:2", "cpu"]
    no_card, no_number, second = notices(finished)
    assert "the last one is acme:2" in no_card
    assert "a card such as acme:1" in no_number
    assert "torchvulkan cannot be loaded beside the acme plug-in" in second


def test_a_plugin_that_upstream_knows_is_left_alone(tmp_path):
    (tmp_path / "torch_other.py").write_text(PLUGIN.format("npu", ["Ascend"]))
    code = "import torch_other, hf_anydevice; print({str(fix.state) for fix in hf_anydevice.status()})"
    assert run_code(code, cwd=tmp_path).stdout == "{'not needed'}\n"


def test_a_missing_plugin_gives_one_message_with_what_to_install():
    code = """
        import sys
        sys.modules["torchvulkan"] = None
        import torch, torch.utils.checkpoint, hf_anydevice
        print(hf_anydevice.device(), hf_anydevice.device())
        """
    finished = run_code(code, HF_ANYDEVICE_DEVICE="vulkan")
    (message,) = notices(finished)
    assert re.search("torchvulkan is not installed. Install it with `.* torchvulkan`", message)
    assert finished.stdout == "cpu cpu\n"


def test_a_plugin_without_a_device_gives_one_message_with_what_to_install(vulkan, tmp_path):
    no_driver = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(tmp_path / "none.json"))
    code = "import hf_anydevice; print(hf_anydevice.device(), hf_anydevice.device())"
    finished = run_code(code, **vulkan, **no_driver)
    (message,) = notices(finished)
    assert "finds no device" in message
    assert "mesa-vulkan-drivers" in message
    assert finished.stdout == "cpu cpu\n"


def test_a_second_plugin_is_refused_before_it_loads(vulkan, tmp_path):
    (tmp_path / "pytorch_ocl.py").write_text("raise SystemExit('the second plug-in ran')")
    finished = run_code("import torch, pytorch_ocl", status=1, cwd=tmp_path, **vulkan)
    assert "pytorch_ocl cannot be loaded beside the vulkan plug-in" in finished.stderr
