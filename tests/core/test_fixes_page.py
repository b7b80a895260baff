import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_of_fixes_is_current():
    render = runpy.run_path(str(ROOT / "tools" / "write_fixes_page.py"))["render"]
    assert (ROOT / "docs" / "fixes.md").read_text(encoding="utf-8") == render(), "run `make docs`"
