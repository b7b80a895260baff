"""The conformance command, on the real torchvulkan and on the simulated pytorch_ocl."""

import pytest

from anydevice_conformance import results
from interpreters import run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "label"), [("vulkan", "real runtime, software renderer"), ("ocl", "simulated")]
)
def test_smoke_and_fixes_pass_and_say_what_they_ran_on(request, plugin, label, tmp_path):
    command = ["-m", "hf_anydevice.cli", "conformance", "run", "--suite=smoke,fixes", "--out", tmp_path]
    printed = run(*command, **request.getfixturevalue(plugin)).stdout
    [result] = map(results.read, tmp_path.glob("*.json"))
    assert f"{plugin} ({label})" in printed
    assert result.verdicts()[results.Verdict.MENDED] > 30
    assert any("small random model" in note for note in result.notes) == (plugin == "vulkan")
