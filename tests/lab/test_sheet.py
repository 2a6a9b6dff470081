import math

import pytest

from attngrad.lab.sheet import brief


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (-0.0, "0"),
        (0.1 + 0.2, "0.3"),
        (-0.125, "−0.125"),
        (0.99996, "1.000"),
        (12.3456, "12.35"),
        (1234.5678, "1235"),
        (-4.2e-5, "−4e−5"),
        (3e12, "3e12"),
        (1e-17, "≈0"),
        (-math.inf, "−∞"),
    ],
)
def test_a_cell_is_short_and_shows_whether_it_was_rounded(value, text):
    assert brief(value, decimals=3) == text
