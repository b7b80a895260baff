import pytest

VULKAN_LOADER = "/usr/lib/x86_64-linux-gnu/libvulkan.so.1"
OPENCL_LOADER = "/usr/lib/x86_64-linux-gnu/libOpenCL.so.1"


@pytest.fixture
def vulkan(computer):
    computer.install_torch("2.13.0+cpu")
    computer.install("torchvulkan", "0.2.1")
    computer.write(VULKAN_LOADER)
    computer.set("HF_ANYDEVICE_DEVICE", " Vulkan ")
    return computer


@pytest.fixture
def opencl(computer):
    computer.install_torch("2.4.1+cpu")
    computer.install("pytorch_ocl", "0.2.0+torch2.4")
    computer.write(OPENCL_LOADER)
    computer.set("HF_ANYDEVICE_DEVICE", "ocl")
    return computer


def test_a_hardware_vulkan_driver(vulkan):
    vulkan.add_vulkan_driver("lvp")
    vulkan.add_vulkan_driver("intel")
    assert vulkan.complaints() == []
    assert vulkan.complaints(device="vulkan", device_name="Intel(R) Arc(tm) A770") == []


def test_no_vulkan_loader(vulkan):
    vulkan.add_vulkan_driver("intel")
    vulkan.remove(VULKAN_LOADER)
    assert "loader" in vulkan.finding("vulkan-driver").message


def test_manifests_that_are_broken_or_stale_are_no_driver(vulkan):
    vulkan.add_vulkan_driver("intel")
    vulkan.remove("/usr/lib/x86_64-linux-gnu/libvulkan_intel.so")
    vulkan.write("/etc/vulkan/icd.d/cut_short.json", '{"ICD": {')
    vulkan.write("/etc/vulkan/icd.d/other.json", "[]")
    assert vulkan.finding("vulkan-driver").commands == ("sudo apt install libvulkan1 mesa-vulkan-drivers",)


def test_a_driver_older_than_vulkan_1_3(vulkan):
    vulkan.add_vulkan_driver("freedreno", "1.1.230")
    assert "has 1.1" in vulkan.finding("vulkan-driver").message


def test_a_variable_that_names_no_driver(vulkan):
    vulkan.add_vulkan_driver("intel")
    vulkan.set("VK_DRIVER_FILES", "/usr/share/vulkan/icd.d/intel_icd.json")
    assert vulkan.finding("vulkan-driver").commands == ("unset VK_DRIVER_FILES",)
    vulkan.set("VK_DRIVER_FILES", "/usr/share/vulkan/icd.d/intel_icd.x86_64.json")
    assert vulkan.complaints() == []


def test_a_software_renderer_is_known_by_its_manifest_or_its_name(vulkan):
    vulkan.add_vulkan_driver("lvp")
    assert vulkan.complaints() == ["warning vulkan-software"]
    vulkan.add_vulkan_driver("intel")
    assert vulkan.complaints(device="vulkan", device_name="llvmpipe (LLVM 19.1.7)") == [
        "warning vulkan-software"
    ]


def test_a_torch_too_old_for_torchvulkan(vulkan):
    vulkan.install_torch("2.9.1+cpu")
    assert vulkan.finding("plugin-torch").commands == ('python -m pip install "torch>=2.10"',)


def test_a_plugin_that_nobody_asked_for_makes_no_problem(vulkan):
    vulkan.set("HF_ANYDEVICE_DEVICE", "")
    assert vulkan.complaints() == ["warning vulkan-driver", "warning vulkan-unused"]


@pytest.mark.parametrize("name", ["vulkan", "ocl"])
def test_a_named_device_without_its_plugin(computer, name):
    computer.install_torch("2.13.0+cpu")
    computer.set("HF_ANYDEVICE_DEVICE", name)
    assert computer.complaints() == [f"problem {name}-plugin", f"problem {name}-driver"]


def test_a_hardware_opencl_driver(opencl):
    opencl.write("/etc/OpenCL/vendors/rusticl.icd", "libRusticlOpenCL.so.1\r\n")
    assert opencl.complaints() == []
    opencl.remove(OPENCL_LOADER)
    assert "loader" in opencl.finding("ocl-driver").message


def test_an_opencl_driver_that_was_uninstalled(opencl):
    opencl.write("/etc/OpenCL/vendors/intel.icd", "/usr/lib/x86_64-linux-gnu/intel-opencl/libigdrcl.so\n")
    assert "No OpenCL driver" in opencl.finding("ocl-driver").message


def test_opencl_on_the_cpu_alone(opencl):
    opencl.write("/etc/OpenCL/vendors/pocl.icd", "libpocl.so.2.10.0")
    assert opencl.complaints(device="ocl") == ["warning ocl-software"]


def test_a_vendors_folder_that_is_not_there(opencl):
    opencl.write("/etc/OpenCL/vendors/rusticl.icd", "libRusticlOpenCL.so.1")
    opencl.set("OCL_ICD_VENDORS", "/opt/old-sdk/vendors")
    assert opencl.finding("ocl-driver").commands == ("unset OCL_ICD_VENDORS",)


def test_pytorch_ocl_for_another_torch(opencl):
    opencl.install_torch("2.13.0+cpu")
    assert '"torch==2.4.*"' in opencl.finding("plugin-torch").commands[0]
