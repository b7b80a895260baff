import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_of_fixes_is_current():
    render = runpy.run_path(str(ROOT / "tools" / "write_fixes_page.py"))["render"]
    assert (ROOT / "docs" / "fixes.md").read_text(encoding="utf-8") == render(), "run `make docs`"


def test_the_architecture_page_names_every_folder_of_the_package():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    folders = {file.parent.name for file in (ROOT / "adapters" / "hf_anydevice").glob("*/**/__init__.py")}
    assert {name for name in folders if f"{name}/`" not in page} == set()
