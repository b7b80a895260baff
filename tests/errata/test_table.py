import runpy
from pathlib import Path

import pytest

from hf_anydevice._catalogue import catalogue
from hf_anydevice.errata.table import ERRATA
from hf_anydevice.errata.watch import _operators_of

ROOT = Path(__file__).parents[2]


def test_the_page_of_errata_is_current():
    render = runpy.run_path(str(ROOT / "tools" / "write_errata_page.py"))["render"]
    assert (ROOT / "docs" / "errata.md").read_text(encoding="utf-8") == render(), "run `make docs`"


def test_a_name_means_one_thing_in_hf_anydevice_skip():
    names = [named.name for named in (*ERRATA, *catalogue())]
    assert len(set(names)) == len(names)


def test_every_row_can_be_decided_and_names_operators_that_exist():
    pytest.importorskip("bitsandbytes")
    for erratum in ERRATA:
        assert erratum.probe or erratum.known, erratum.name
        assert len(_operators_of(erratum)) == sum(len(mend.operators.split()) for mend in erratum.mends), (
            erratum.name
        )
