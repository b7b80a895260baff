"""What every patch must say of itself."""

import pytest

from hf_anydevice import cli
from hf_anydevice._catalogue import catalogue
from hf_anydevice._patches.catalogue import LANDMARKS, series


@pytest.mark.parametrize("patch", series(), ids=lambda patch: patch.name)
def test_a_patch_explains_itself(patch):
    assert patch.fix in [fix.name for fix in catalogue()]
    assert patch.base.startswith(f"{patch.library} ")
    assert patch.author == ("hf-anydevice", "patches@hf-anydevice.invalid")
    assert patch.state != "sent: ", "without Forwarded, DEP-3 takes a patch to have been sent"
    assert all(patch.proven_on)
    assert "model-written" in patch.explanation
    assert "\n\n    " in patch.explanation, "there is no reproducer"
    assert "    def test_" in patch.diff
    assert "anydevice" not in patch.diff
    assert not patch.subject.startswith("["), "`git am` would drop the brackets"


@pytest.mark.parametrize("library", LANDMARKS)
def test_silent_faults_come_first(library):
    silences = [patch.is_silent for patch in series(library)]
    assert silences
    assert silences == sorted(silences, reverse=True)


def test_the_list_shows_every_patch(capsys):
    assert cli.main(["patches", "list"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert all([patch.fix, "not", "sent"] in rows for patch in series() if patch.state == "not sent")
