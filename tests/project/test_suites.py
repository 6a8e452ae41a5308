"""The list of slow tests is in step with the tests."""

import pytest
from conftest import SLOW
from support import ROOT


@pytest.mark.parametrize("entry", SLOW)
def test_each_entry_of_the_slow_list_names_a_test(entry):
    file, _, function = entry.partition("::")
    path = ROOT / "tests" / file
    assert path.exists()
    assert not function or f"def {function}" in path.read_text()
