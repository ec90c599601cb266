import pytest

from tests.support.oversized import CASES

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("name", CASES)
def test_oversized_or_damaged_input_is_refused_in_words(plain_cli, name):
    command, words = CASES[name](plain_cli.folder)
    said = plain_cli(*command, code=1).stderr
    assert words in said
    assert "Unexpected" not in said
