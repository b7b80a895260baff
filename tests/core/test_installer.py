"""Which tool manages an environment, told from its files. test_installing.py types the lines for real."""

import re
from pathlib import Path

import pytest

from hf_anydevice._installer import installer_of
from interpreters import run_code

ROOT = Path(__file__).parents[2]
BY_UV = {"env/pyvenv.cfg": "home = /usr/bin\nuv = 0.9.0\n"}
CONDA = {"env/conda-meta/history": "# cmd: /opt/miniforge3/bin/conda create -n env python\n"}
CONDAS_TORCH = {f"env/conda-meta/{name}-2.13.0-cpu_generic_0.json": "{}" for name in ("pytorch", "libtorch")}
IN_A_PROJECT = {".venv/pyvenv.cfg": "uv = 0.9.0\n", "uv.lock": ""}


@pytest.fixture
def made_of(tmp_path, monkeypatch):
    for name in ("UV", "UV_PROJECT_ENVIRONMENT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))

    def make(files, has_pip=True, python="python"):
        prefix = tmp_path / next(iter(files)).removesuffix("/pyvenv.cfg").partition("/conda-meta")[0]
        executable = prefix / "bin" / python
        for path, text in {executable: "", **{tmp_path / name: text for name, text in files.items()}}.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)
        return installer_of(executable, prefix, has_pip)

    return make


@pytest.mark.parametrize(
    ("files", "has_pip", "lines"),
    [
        ({"env/pyvenv.cfg": ""}, True, "python -m pip install peft"),
        ({"env/pyvenv.cfg": ""}, False, "python -m ensurepip; python -m pip install peft"),
        (BY_UV, False, "uv pip install peft"),
        (BY_UV, True, "python -m pip install peft"),
        ({**BY_UV, "tools/uv": ""}, True, "uv pip install peft"),
        ({**BY_UV, "uv.lock": ""}, False, "uv pip install peft"),
        (IN_A_PROJECT, False, "uv add peft"),
        (
            {"cache/builds/1/pyvenv.cfg": "uv = 0.9.0", "cache/CACHEDIR.TAG": ""},
            False,
            "uv run --with peft ...",
        ),
        (CONDA, True, "python -m pip install peft"),
        (CONDA, False, "conda install --channel conda-forge pip; python -m pip install peft"),
        ({**CONDA, **CONDAS_TORCH}, True, "conda install --channel conda-forge peft"),
        (
            {"env/conda-meta/history": "# cmd: micromamba create -n conda\n", **CONDAS_TORCH},
            True,
            "micromamba install --channel conda-forge peft",
        ),
    ],
)
def test_the_lines_suit_the_environment(made_of, files, has_pip, lines):
    assert "; ".join(made_of(files, has_pip).install("peft")) == lines


def test_a_project_may_keep_its_environment_elsewhere(made_of, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_PROJECT_ENVIRONMENT", str(tmp_path / "env"))
    (tmp_path / "project" / "src").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project" / "src")
    assert made_of({**BY_UV, "project/uv.lock": ""}, has_pip=False).install("peft") == ["uv add peft"]


def test_a_python_that_has_only_a_longer_name(made_of):
    assert made_of({"usr/pyvenv.cfg": ""}, python="python3").check() == ["python3 -m pip check"]


def test_condas_torch_is_removed_by_conda_and_a_plug_in_leaves_it_alone(made_of):
    conda = made_of({**CONDA, **CONDAS_TORCH})
    lines = ["conda remove --force pytorch libtorch", 'python -m pip install "torch>=2.10"']
    assert conda.install("torch>=2.10") == conda.replace_torch("torch>=2.10") == lines
    assert conda.install("torchvulkan") == ["python -m pip install torchvulkan"]


def test_no_other_file_spells_out_such_a_line():
    files = [
        file for root in ("adapters", "conformance", "simulator") for file in (ROOT / root).rglob("*.py")
    ]
    line = re.compile(r"\b(pip3?|conda) (un)?install\b|\buv add\b")
    spelling = [file.name for file in files if line.search(file.read_text(encoding="utf-8"))]
    assert spelling == ["_installer.py"]


def test_asking_for_the_installer_leaves_setuptools_usable():
    run_code("from hf_anydevice._installer import installer; installer(); import setuptools")
