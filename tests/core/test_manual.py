import re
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


def headings(page):
    """As GitHub makes anchors of them."""
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_within_the_project_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in headings(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []
