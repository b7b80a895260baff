"""Each patch, on the real release: it mends its gap, passes its own test, and is not harmed by the fix."""

import collections
import functools
import importlib.metadata
import importlib.util
import io
import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import ruff

from anydevice_conformance import upstream
from anydevice_conformance.runner.targets import installed_version
from hf_anydevice import cli
from hf_anydevice._patches.catalogue import LANDMARKS, series
from interpreters import run

PATCHES = series()
PROOFS = [(patch, device) for patch in PATCHES for device in patch.proven_on]
IN_CI = {"accelerate", "transformers", "out-of-memory-errors"}
# The other fixes cannot see their gap without starting the device, so they wait for a release to be named.
RETIRED_BY_A_PROBE = {
    "autocast-queries",
    "experts-decoding",
    "out-of-memory-errors",
    "tensor-parallel-backend",
}
# The folder to put on the path, where it is not `src`.
IMPORT_ROOTS = {"torch": ".", "sentence-transformers": "."}
# torch's wheel does not carry its lint settings. These are ruff's rules for outright mistakes.
TORCH_RULES = ("--isolated", "--select=E9,F", "--ignore=F403,F405")


def unpack_sdist(library, folder):
    archive = upstream._download(upstream._INDEX, library, importlib.metadata.version(library))
    with tarfile.open(fileobj=io.BytesIO(archive)) as sdist:
        sdist.extractall(folder, filter="data")
    (root,) = folder.iterdir()
    for file in root.rglob("*.py"):  # sentence-transformers is packed on Windows
        file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n"))
    return root


def copy_torch(folder):
    """The Python files are copied, and the rest is linked to."""

    def copy(source, target):
        return shutil.copy2(source, target) if source.endswith(".py") else Path(target).symlink_to(source)

    installed = Path(importlib.util.find_spec("torch").origin).parent
    shutil.copytree(installed, folder / "torch", copy_function=copy, ignore=shutil.ignore_patterns("include"))
    return folder


@pytest.fixture(scope="module")
def repository(tmp_path_factory, git):
    """A fresh git repository of a library's release, with our branches made by the command."""

    @functools.cache
    def make(library):
        for base in {patch.base for patch in series(library)}:
            if base != f"{library} {installed_version(library)}".partition("+")[0]:
                pytest.skip(f"the patches are for {base}")
        folder = tmp_path_factory.mktemp(library)
        root = copy_torch(folder) if library == "torch" else unpack_sdist(library, folder)
        # peft insists on one release of ruff. Any will do to compare the code before and after.
        if (settings := root / "pyproject.toml").exists():
            settings.write_text(re.sub(r"(?m)^required-version.*", "", settings.read_text()))
        git(root, "init", "--initial-branch=main")
        git(root, "-c", "core.compression=0", "add", "*.py")
        git(root, "commit", "--message=The release")
        assert cli.main(["patches", "branch", str(root)]) == 0
        return root

    return make


def touched_files(patch):
    return re.findall(r"^\+\+\+ b/(\S+)", patch.diff, re.MULTILINE)


def is_test(file):
    return file.startswith("test")


def prove(patches, device, roots, folder):
    tests = {
        name: patch.fix for patch in patches for name in re.findall(r"^\+ +def (test_\w+)", patch.diff, re.M)
    }
    request = {
        "checks": {patch.fix: patch.check for patch in patches},
        "libraries": sorted({patch.library for patch in patches}),
        "tests": tests,
        "test_files": [str(file) for file in sorted(folder.rglob("test_*.py"))],
    }
    (folder / "request.json").write_text(json.dumps(request))
    device_type = device.partition(",")[0].replace("rocm", "cuda")
    variables = {
        "HF_ANYDEVICE": "0",
        "HF_ANYDEVICE_DEVICE" if device == "vulkan" else "HF_ANYDEVICE_SIMULATE": device,
        "ANYDEVICE_CONFORMANCE_DEVICE": device_type,
        "TRANSFORMERS_TEST_DEVICE": device_type,
        "PYTHONPATH": ":".join(map(str, roots)),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    finished = run(
        Path(__file__).with_name("prover.py"), "request.json", "answer.json", cwd=folder, **variables
    )
    return json.loads((folder / "answer.json").read_text()), finished.stdout[-6000:]


@pytest.fixture
def regression_tests(repository, git, tmp_path):
    """Copies out the test files as a patch leaves them."""

    def copy(patch):
        (folder := tmp_path / patch.name.replace("-", "_")).mkdir()
        for file in filter(is_test, touched_files(patch)):
            (folder / Path(file).name).write_text(
                git(repository(patch.library), "show", f"{patch.branch}:{file}")
            )

    return copy


def lint(root, library, files):
    """Ruff's complaints under the library's own settings. A newer ruff has some about the release too."""

    def ask(*command):
        present = [file for file in files if (root / file).exists()]
        arguments = [ruff.find_ruff_bin(), *command, "--no-cache", *present]
        finished = subprocess.run(arguments, cwd=root, capture_output=True, text=True, check=False)
        assert finished.returncode in (0, 1), finished.stderr
        return finished.stdout

    faults = json.loads(ask("check", "--output-format=json", *(TORCH_RULES if library == "torch" else ())))
    layout = "" if library == "torch" else ask("format", "--diff")
    changed_lines = re.findall(r"^[-+].*", layout, re.MULTILINE)
    return collections.Counter([*((fault["filename"], fault["message"]) for fault in faults), *changed_lines])


def needs(device):
    if device == "vulkan" and importlib.util.find_spec("torchvulkan") is None:
        pytest.skip("needs torchvulkan")


@pytest.mark.parametrize(
    "library", [pytest.param(name, marks=[pytest.mark.slow] * (name not in IN_CI)) for name in LANDMARKS]
)
def test_each_patch_applies_alone_and_passes_upstreams_lint(repository, git, library):
    root = repository(library)
    branches = git(root, "branch", "--list", "hf-anydevice/*", "--format=%(refname:short)").split()
    assert sorted(branches) == sorted(patch.branch for patch in series(library))
    git(root, "switch", "main")
    before = lint(root, library, {file for patch in series(library) for file in touched_files(patch)})
    for patch in series(library):
        git(root, "switch", patch.branch)
        assert git(root, "rev-list", "--count", "main..") == "1"
        assert not lint(root, library, touched_files(patch)) - before, patch.name


@pytest.mark.slow
@pytest.mark.parametrize("library", LANDMARKS)
def test_git_am_takes_the_whole_series(repository, git, library):
    root = repository(library)
    git(root, "switch", "--detach", "main")
    git(root, "am", *sorted((Path(__file__).parents[2] / "patches" / library).glob("*.patch")))
    assert git(root, "rev-list", "--count", "main..") == str(len(series(library)))


@pytest.mark.slow
@pytest.mark.parametrize("device", sorted({device for _, device in PROOFS}))
def test_without_the_patches_each_check_and_each_test_fails(regression_tests, tmp_path, device):
    needs(device)
    patches = [patch for patch in PATCHES if device in patch.proven_on]
    for patch in patches:
        regression_tests(patch)
    answer, output = prove(patches, device, [], tmp_path)
    found = {
        patch.fix: (
            "failed" in answer["checks"].get(patch.fix, ()),
            "failed" in answer["tests"].get(patch.fix, ()),
            answer["states"][patch.fix],
        )
        for patch in patches
    }
    assert found == dict.fromkeys(found, (True, True, "applied")), output


@pytest.mark.parametrize(
    ("patch", "device"),
    [
        pytest.param(
            patch, device, id=f"{patch.name}-{device}", marks=[pytest.mark.slow] * (patch.name not in IN_CI)
        )
        for patch, device in PROOFS
    ],
)
def test_with_the_patch_they_pass_and_the_fix_retires_or_does_no_harm(
    repository, git, regression_tests, tmp_path, patch, device
):
    needs(device)
    root = repository(patch.library)
    git(root, "switch", patch.branch)
    regression_tests(patch)
    answer, output = prove([patch], device, [root / IMPORT_ROOTS.get(patch.library, "src")], tmp_path)
    assert Path(answer["files"][patch.library]).is_relative_to(root)
    assert set(answer["checks"].get(patch.fix, ())) == {"passed"}, output
    assert set(answer["tests"].get(patch.fix, ())) == {"passed"}, output
    assert answer["states"][patch.fix] == ("not needed" if patch.fix in RETIRED_BY_A_PROBE else "applied")
    if patch.fix != "idle-cards-notice":  # its notice is then given twice
        assert set(answer["checks_with_fixes"][patch.fix]) == {"passed"}, output
