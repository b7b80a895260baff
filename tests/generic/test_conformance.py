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
    smoke = [test for test in result.tests if test.suite == "smoke"]
    assert [test.id for test in smoke if test.patched.status is results.Status.SKIP] == []
    assert any(test.verdict is results.Verdict.MENDED for test in smoke)
    assert any("small random model" in note for note in result.notes) == (plugin == "vulkan")
