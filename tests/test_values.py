import numpy as np
import pytest

from replaydb._values import as_flag


@pytest.mark.parametrize("kind", [bool, int, float, np.bool_, np.uint8, np.array])
def test_a_flag_may_be_any_spelling_of_0_or_1(kind):
    assert as_flag(kind(1), "pad") is True
    assert as_flag(kind(0), "pad") is False


@pytest.mark.parametrize("value", ["edge", "no", "", 2, -1, 0.5, float("nan"), [True], np.ones(2, bool)])
def test_anything_else_is_no_flag(value):
    with pytest.raises((TypeError, ValueError), match="pad must be True or False"):
        as_flag(value, "pad")
