"""Each way of installing, outside the checkout, switches the fixes on; uninstalling leaves nothing."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from interpreters import environment

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
IS_ACTIVE = "import torch.utils.checkpoint; print(hasattr(torch.mps, '_initialized'))"


def call(*command, cwd=None, **variables):
    finished = subprocess.run(
        command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return folder


def test_the_metadata_passes_twine(dist):
    call(sys.executable, "-m", "twine", "check", "--strict", *dist.iterdir())


def run_every_command(command, folder):
    (folder / "script.py").write_text("import torch\nprint(torch.ones(2).cuda().sum())")
    [result] = (folder / "results").glob("*.json")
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
        assert words in call(command, *arguments.split(), cwd=folder, simulate="mps", COLUMNS="200").stdout


@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "editable"])
def test_it_activates_by_itself_and_uninstalls_cleanly(source, dist, tmp_path):
    arguments = {
        "wheel": [*dist.glob("*-py3-none-any.whl")],
        "sdist": [*dist.glob("*.tar.gz")],
        "git": [f"git+{ROOT.as_uri()}"],
        "editable": ["--editable", ROOT],
    }[source]
    home = tmp_path / "venv"
    venv.create(home, with_pip=True)
    python = home / "bin" / "python"
    call(python, "-m", "pip", "install", "--no-deps", *arguments)
    # torch and the libraries are borrowed; a path in a .pth file does not run that folder's own hooks.
    site = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    (site / "zz_borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert call(python, "-c", IS_ACTIVE, cwd=tmp_path, simulate="mps").stdout == "True\n"
    command = home / "bin" / "hf-anydevice"
    call(command, "conformance", "run", "--simulate", "mps", "--out", "results", cwd=tmp_path)
    assert (tmp_path / "results" / "index.html").is_file()
    assert "checkpoint-rng" in call(command, "patches", "list", cwd=tmp_path, COLUMNS="200").stdout

    if source == "wheel":
        run_every_command(command, tmp_path)

    call(python, "-m", "pip", "uninstall", "--yes", "hf-anydevice")
    after = call(
        python, "-c", "import sys; print([m for m in sys.modules if 'anydevice' in m])", cwd=tmp_path
    )
    assert (after.stdout, after.stderr) == ("[]\n", "")
    assert not list(site.glob("*anydevice*"))
