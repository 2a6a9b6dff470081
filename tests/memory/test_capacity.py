import pytest

from attngrad.memory import GPTShape, account, fit, largest, parse_capacity

SHAPE = GPTShape(layers=24, heads=16, width=1024)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("80GB", 80e9), ("80 gb", 80e9), ("24GiB", 24 * 2**30), ("24gib", 24 * 2**30), ("1.5T", 1.5e12), ("8e10", 8e10)],
)
def test_capacity_is_read_in_either_unit(text, nbytes):
    assert parse_capacity(text) == nbytes


@pytest.mark.parametrize("text", ["80", "-1GB", "0GB", "GB", "1,5GB", "nanGB", "9e99GB", "80 gallons"])
def test_unclear_capacity_is_refused(text):
    with pytest.raises(ValueError, match="capacity is"):
        parse_capacity(text)


def test_verdicts():
    ledger = account(7e9)
    verdicts = [fit(ledger, capacity) for capacity in ("141GB", "112GB", "111.9GB")]
    assert [one.verdict for one in verdicts] == ["fits", "borderline", "does not fit"]
    assert [one.fits for one in verdicts] == [True, False, False]


@pytest.mark.parametrize("option", ["batch", "length"])
@pytest.mark.parametrize("attention", ["plain", "fused"])
@pytest.mark.parametrize("capacity", ["9GB", "24GiB", "80GB", "3TB"])
def test_the_largest_fits_and_the_next_does_not(option, attention, capacity):
    ledger = account(SHAPE, batch=3, length=700, attention=attention)
    size = largest(ledger, option, capacity)
    assert fit(ledger.changed(**{option: size}), capacity).fits
    assert not fit(ledger.changed(**{option: size + 1}), capacity).fits


def test_largest_when_nothing_fits_or_nothing_depends_on_it():
    assert largest(account(SHAPE), "batch", "1GB") == 0
    assert largest(account(SHAPE, length=10**6), "batch", "80GB") == 0
    assert largest(account(7e9), "batch", "200GB") is None
