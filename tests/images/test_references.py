"""From the image file to the log-probabilities, against transformers."""

import pytest

from tests.seeing import CHATS, GREEDY, assert_as_in_transformers, chat


@pytest.mark.parametrize("case", CHATS)
def test_log_probabilities(model, name, case):
    assert_as_in_transformers(model.chat(chat(case), **GREEDY).result(), name, case)
