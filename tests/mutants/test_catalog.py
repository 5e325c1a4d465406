import pytest

from tests.builds import ROOT
from tests.mutants import catalog


@pytest.mark.parametrize("name", catalog.names())
def test_every_mutant_still_fits_the_sources(name):
    edits = [(mutant.name, edit) for mutant in catalog.load(name) for edit in mutant.edits]
    assert edits
    assert [name for name, e in edits if e["old"] not in (ROOT / e["path"]).read_text()] == []


@pytest.mark.parametrize("name", sorted({*catalog.names()} - {"gpu"}))
def test_every_mutant_names_tests_that_exist(name):
    for mutant in catalog.load(name):
        assert mutant.tests, mutant.name
        assert all((ROOT / test.split("::")[0]).exists() for test in mutant.tests), mutant.name
