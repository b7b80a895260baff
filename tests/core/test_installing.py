"""Each way of installing, outside the checkout, switches the fixes on; uninstalling leaves nothing.

The package's own dependencies are fetched. torch and the libraries are borrowed from this environment.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from interpreters import environment

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
TRAINER = Path(__file__).with_name("trainer_script.py")
# For each tool, as docs/install.md gives them: how to install, how to uninstall, and how to start a program.
TOOLS = {
    "pip": ("python -m pip install", "python -m pip uninstall --yes", ""),
    "uv": ("uv pip install", "uv pip uninstall", ""),
    "uv project": ("uv add", "uv remove", "uv run"),
}


def call(*command, cwd=None, **variables):
    finished = subprocess.run(
        command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


class User:
    """Someone who has just made an environment with this tool in `folder`, and types into a shell there."""

    def __init__(self, tool, folder):
        self.folder, self.home = folder, folder / ".venv"
        self.install, self.uninstall, self.start = TOOLS[tool]
        self.site = Path(sysconfig.get_path("purelib", vars={"base": str(self.home)}))
        (tools := folder / "tools").mkdir()
        (tools / "uv").symlink_to(pytest.importorskip("uv").find_uv_bin())
        active = [] if self.start else [self.home / "bin"]
        self.variables = {
            "PATH": os.pathsep.join(map(str, [*active, tools, os.environ["PATH"]])),
            "VIRTUAL_ENV": str(self.home),
            "UV_PYTHON_DOWNLOADS": "never",
            "COLUMNS": "200",
        }
        if tool == "pip":
            venv.create(self.home, with_pip=True, symlinks=True)
        else:
            self.type(f"uv venv --python {sys.executable}")
        if tool == "uv project":
            self.type(f"uv init --bare --no-workspace --name mine --python {sys.executable}")

    def type(self, line, **variables):
        return call("sh", "-ec", line, cwd=self.folder, **self.variables, **variables)

    def borrow_the_libraries(self):
        # A path in a .pth file does not run that folder's own hooks.
        (self.site / "zz_borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def advice(self, start=None):
        """The doctor's commands, by the name of its check."""
        printed = self.type(f"{start or self.start} hf-anydevice doctor --json || true").stdout
        return {finding["check"]: finding["commands"] for finding in json.loads(printed)["findings"]}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    [found] = dist.glob("*-py3-none-any.whl")
    return found


def test_the_wheel_holds_the_sources_that_are_compiled_later(wheel):
    folders = ("adapters/hf_anydevice/kernels/metal", "simulator/anydevice_simulator/shaders")
    sources = [path for folder in folders for path in (ROOT / folder).iterdir() if path.is_file()]
    assert any(path.suffix == ".metal" for path in sources)
    with zipfile.ZipFile(wheel) as archive:
        assert {"/".join(path.relative_to(ROOT).parts[1:]) for path in sources} <= set(archive.namelist())


def test_the_metadata_passes_twine(dist):
    call(sys.executable, "-m", "twine", "check", "--strict", *dist.iterdir())


def train(user, start, **variables):
    shutil.copy(TRAINER, user.folder)
    return user.type(f"{start} python {TRAINER.name}", simulate="mps", **variables).stdout.splitlines()[-1]


def assert_nothing_is_left(user):
    code = "import sys; print([name for name in sys.modules if 'anydevice' in name])"
    after = call(user.home / "bin" / "python", "-c", code, cwd=user.folder)
    assert (after.stdout, after.stderr) == ("[]\n", "")
    assert not list(user.home.rglob("*anydevice*"))


@pytest.mark.parametrize(
    ("tool", "source"),
    [
        *(("pip", source) for source in ("wheel", "git", "sdist", "editable")),
        *(("uv", source) for source in ("wheel", "git")),
        ("uv project", "git"),
    ],
)
def test_trainer_is_right_once_it_is_installed_and_uninstalling_leaves_nothing(
    tool, source, dist, wheel, tmp_path
):
    arguments = {
        "wheel": wheel,
        "git": f"git+{ROOT.as_uri()}",
        "sdist": next(dist.glob("*.tar.gz")),
        "editable": f"--editable {ROOT}",
    }[source]
    user = User(tool, tmp_path)
    user.type(f"{user.install} {arguments}")
    assert not list(user.site.glob("torch*")), "a dependency has brought a torch"
    user.borrow_the_libraries()

    assert train(user, user.start) == "mps same"
    assert "checkpoint-rng" in user.type(f"{user.start} python -m hf_anydevice patches list").stdout
    if (tool, source) == ("pip", "wheel"):
        assert train(user, user.start, HF_ANYDEVICE="0") == "mps different"

    user.type(f"{user.uninstall} hf-anydevice")
    assert_nothing_is_left(user)


def test_uv_run_lends_it_to_one_command(wheel, tmp_path):
    user = User("uv project", tmp_path)
    start = f"uv run --with {wheel}"
    assert user.advice(start)["libraries"] == ["uv run --with transformers --with accelerate ..."]
    user.borrow_the_libraries()
    assert train(user, start) == "mps same"
    assert_nothing_is_left(user)


def publish(index, name, version):
    """Adds an empty package to an index that is made of folders."""
    (index / name).mkdir(parents=True)
    file_name, records = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(index / name / file_name, "w") as archive:
        archive.writestr(f"{name}/__init__.py", f"build = {index.name!r}")
        archive.writestr(f"{records}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{records}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{records}/RECORD", "".join(f"{each},,\n" for each in archive.namelist()))
    (index / name / "index.html").write_text(f'<a href="{file_name}">{file_name}</a>')


@pytest.mark.parametrize("tool", TOOLS)
def test_the_lines_that_we_print_work_as_typed(tool, wheel, tmp_path):
    """The vendor's torch is the older one, as it often is, so no mere upgrade would take it."""
    usual, vendors = tmp_path / "usual", tmp_path / "vendors"
    publish(usual, "torch", "2.13.0")
    publish(vendors, "torch", "2.12.0+rocm7")
    user = User(tool, tmp_path)
    user.type(f"{user.install} {wheel}")
    # No setting of this machine may offer another torch.
    user.variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": ""}

    def follow(advice):
        code = f"from hf_anydevice._installer import installer; print(*installer().{advice}, sep=chr(10))"
        user.type(user.type(f'{user.start} python -c "{code}"').stdout)
        return user.type(f"{user.start} python -c 'import torch; print(torch.build)'").stdout.strip()

    assert user.advice()["libraries"] == [f"{user.install} transformers accelerate"]
    assert follow(f"install('torch>=2.10', index='{usual.as_uri()}')") == "usual"
    assert follow(f"replace_torch('torch[device-gfx1100]', '{vendors.as_uri()}')") == "vendors"
    assert follow("check()") == "vendors"


def test_every_command_runs_from_the_wheel(wheel, tmp_path):
    user = User("uv", tmp_path)
    user.type(f"{user.install} {wheel}")
    user.borrow_the_libraries()
    user.type("hf-anydevice conformance run --simulate mps --out results")
    (tmp_path / "script.py").write_text("import torch\nprint(torch.ones(2).cuda().sum())")
    [result] = (tmp_path / "results").glob("*.json")
    for arguments, words in (
        ("doctor", "simulated"),
        ("fixes", "checkpoint-rng"),
        ("run --profile script.py", "mps:0"),
        ("run --verify script.py", "mps:0"),
        ("bench --task generate --dtype float32", "Stock"),
        ("conformance share --minutes 1", "Hardware result"),
        ("conformance report results --out site", "index.html"),
        (f"conformance diff {result} {result}", "New failures: 0"),
    ):
        assert words in user.type(f"hf-anydevice {arguments}", simulate="mps").stdout
    user.type(f"{user.uninstall} hf-anydevice")
    assert_nothing_is_left(user)
