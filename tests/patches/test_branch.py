"""`patches branch`, on a small repository that passes for accelerate, with patches made for it."""

import json
import shutil

import pytest

from hf_anydevice import cli
from hf_anydevice._patches import catalogue

LINES = "".join(f"line {number}\n" for number in range(20))
HEADERS = ("Forwarded: no", "Base: accelerate 1.0", "Bug: https://example.invalid/1")


@pytest.fixture
def clone(tmp_path, git, monkeypatch):
    root = tmp_path / "my clone"
    (source := root / "src" / "accelerate").mkdir(parents=True)
    for name in ("__init__", "first", "second"):
        (source / f"{name}.py").write_text(LINES)
    git(root, "init", "--initial-branch=main")
    git(root, "add", ".")
    git(root, "commit", "--message=Start")
    (series := tmp_path / "series" / "accelerate").mkdir(parents=True)
    for number, name in enumerate(("first", "second"), start=1):
        (source / f"{name}.py").write_text(LINES.replace("line 5\n", "mended\n"))
        (root / f"test_{name}.py").write_text("a test\n")
        git(root, "add", ".")
        message = f"Mend the {name}\n\nIt was\nbroken.\n\n    show_it()"
        git(root, "commit", "--message", message, "--author=hf-anydevice <patches@hf-anydevice.invalid>")
        text = git(root, "format-patch", "-1", "--stdout", *(f"--add-header={header}" for header in HEADERS))
        (series / f"000{number}-{name}.patch").write_text(f"{text}\n")
        git(root, "reset", "--hard", "HEAD~")
    monkeypatch.setattr(catalogue, "_folder", lambda: series.parent)
    return root


@pytest.fixture
def branch(clone, capsys):
    def call(folder=clone, status=0):
        assert cli.main(["patches", "branch", str(folder)]) == status
        captured = capsys.readouterr()
        return captured.out + captured.err

    return call


@pytest.fixture
def commit(clone, git):
    def change(file, old, new, *options):
        path = clone / "src" / "accelerate" / file
        path.write_text(path.read_text().replace(f"{old}\n", f"{new}\n"))
        git(clone, "commit", "--all", "--message=Mine", *options)

    return change


def test_one_branch_for_each_patch_and_all_else_as_it_was(clone, git, branch):
    (clone / "src/accelerate/first.py").write_text("staged\n")
    git(clone, "add", ".")
    (clone / "src/accelerate/first.py").write_text("not staged\n")
    (clone / "test_first.py").write_text("not tracked\n")

    def state():
        queries = (
            ["status", "--branch", "--porcelain=2", "--ignored"],
            ["diff"],
            ["reflog"],
            ["stash", "list"],
        )
        return [git(clone, *query) for query in queries], (clone / "test_first.py").read_text()

    before = state()
    assert branch().count("created") == 2
    assert state() == before
    changed = git(clone, "diff", "--name-only", "main", "hf-anydevice/second")
    assert changed.split() == ["src/accelerate/second.py", "test_second.py"]
    log = git(clone, "log", "--format=%an: %B", "main..hf-anydevice/second")
    assert log == "hf-anydevice: Mend the second\n\nIt was\nbroken.\n\n    show_it()"
    description = (clone / ".git/hf-anydevice/first.md").read_text()
    assert description.startswith("# Mend the first\n")
    assert "model-written" in description
    assert description.endswith("It was broken.\n\n    show_it()\n\nRelated: https://example.invalid/1\n")


def test_a_second_run_changes_nothing_and_keeps_an_edited_description(clone, git, branch):
    branch()
    (clone / ".git/hf-anydevice/first.md").write_text("In my own words")
    branches = git(clone, "show-ref")
    assert branch(clone / "src").count("up to date") == 2
    assert git(clone, "show-ref") == branches
    assert (clone / ".git/hf-anydevice/first.md").read_text() == "In my own words"


def test_branches_follow_head_even_where_the_context_has_changed(clone, git, branch, commit):
    branch()
    commit("first.py", "line 3", "changed nearby")
    assert branch().count("moved") == 2
    assert git(clone, "rev-parse", "hf-anydevice/first~") == git(clone, "rev-parse", "main")
    assert "changed nearby\nline 4\nmended" in git(
        clone, "show", "hf-anydevice/first:src/accelerate/first.py"
    )


@pytest.mark.parametrize("options", [(), ("--amend",)])
def test_a_branch_with_the_users_work_is_kept(clone, git, branch, commit, options):
    branch()
    git(clone, "switch", "hf-anydevice/first")
    commit("first.py", "mended", "mended better", *options)
    tip = git(clone, "rev-parse", "HEAD")
    assert "Switch to" in branch(status=2)
    git(clone, "switch", "main")
    commit("second.py", "line 19", "later")
    assert "kept           hf-anydevice/first" in branch()
    assert git(clone, "rev-parse", "hf-anydevice/first") == tip


def test_a_conflict_is_named_and_leaves_nothing(clone, git, branch, commit):
    commit("first.py", "line 5", "mended in another way")
    output = branch(status=1)
    assert "conflict       hf-anydevice/first: both changed src/accelerate/first.py" in output
    assert git(clone, "branch", "--format=%(refname:short)").split() == ["hf-anydevice/second", "main"]
    assert git(clone, "status", "--porcelain") == ""
    assert [path.name for path in (clone / ".git/hf-anydevice").iterdir()] == ["second.md"]


def test_a_merged_patch_gets_no_branch(clone, git, branch):
    branch()
    git(clone, "merge", "hf-anydevice/first")
    git(clone, "branch", "--delete", "hf-anydevice/first")
    assert "already there  hf-anydevice/first" in branch()
    assert git(clone, "branch", "--list", "*first") == ""


def test_a_branch_that_another_work_tree_holds_is_not_moved(clone, git, branch, commit, tmp_path):
    branch()
    git(clone, "worktree", "add", tmp_path / "other", "hf-anydevice/first")
    commit("second.py", "line 19", "later")
    assert "failed         hf-anydevice/first" in branch(status=1)
    assert git(tmp_path / "other", "status", "--porcelain") == ""


def test_a_detached_head_a_stray_git_dir_and_windows_line_ends(clone, git, branch, tmp_path, monkeypatch):
    git(clone, "switch", "--detach")
    for path in tmp_path.glob("series/*/*.patch"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
    assert branch().count("created") == 2


def test_what_is_no_checkout_of_the_three_is_refused(clone, git, branch, tmp_path, monkeypatch):
    assert "not a git checkout" in branch(tmp_path / "absent", status=2)
    other = shutil.copytree(clone, tmp_path / "other", ignore=shutil.ignore_patterns(".git"))
    assert "not a git checkout" in branch(other, status=2)
    git(other, "init")
    assert "no commit" in branch(other, status=2)
    git(other, "commit", "--allow-empty", "--message=Nothing")
    assert "something else" in branch(other, status=2)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "git is not installed" in branch(status=2)


def test_the_state_follows_the_headers(clone, tmp_path, capsys):
    first, second = sorted(tmp_path.glob("series/*/*.patch"))
    first.write_text(first.read_text().replace("Forwarded: no", "Forwarded: https://example.invalid/pull/2"))
    second.write_text(second.read_text().replace("Forwarded: no", "Forwarded: yes\nApplied-Upstream: 1.1"))
    assert cli.main(["patches", "list", "--json"]) == 0
    states = [patch["state"] for patch in json.loads(capsys.readouterr().out)]
    assert states == ["sent: https://example.invalid/pull/2", "merged: 1.1"]
