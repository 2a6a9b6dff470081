import math

import pytest

from attngrad.lab.form import parse_number


@pytest.mark.parametrize(
    ("text", "value"),
    [(" 2 ", 2), ("−.5", -0.5), ("+1E-3", 1e-3), ("3.", 3), ("- 1 / 4", -0.25), ("LN(2)", math.log(2)), ("-ln1", 0)],
)
def test_numbers_as_people_type_them(text, value):
    assert parse_number(text) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" ", "empty"),
        *((text, "not a number") for text in ("1,5", "1 2", "nan", "--1", "ln(2", "1_0", "2**9")),
        *((text, "no finite value") for text in ("1/0", "ln 0", "1e999/1e999")),
        *((text, "too large") for text in ("1000001", "1e999", "-inf", "1/1e-9")),
    ],
)
def test_other_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_number(text)


def test_only_minus_infinity_hides_a_score():
    assert parse_number("−∞", may_hide=True) == -math.inf
    for text in "inf", "-1e999":
        with pytest.raises(ValueError, match="too large"):
            parse_number(text, may_hide=True)
