import numpy as np
import pytest

from attngrad import check_gradients
from tests.check.planted import FAULTS, FUNCTIONS, plant


@pytest.mark.parametrize(("dtype", "large"), [(np.float32, True), (np.float64, True), (np.float64, False)])
@pytest.mark.parametrize(("function", "fault"), FAULTS)
def test_a_planted_fault_is_laid_on_its_input_and_named(function, fault, dtype, large):
    wrong, diagnosis = FAULTS[function, fault]
    report = check_gradients(*plant(function, fault, dtype, large))
    assert not report.ok
    assert (report.wrong, report.undecided) == (wrong.split(), [])
    assert [found.name for found in report.diagnoses] == ([diagnosis] if diagnosis else [])


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_correct_code_raises_no_alarm(function, dtype, large):
    for seed in range(3):
        check_gradients(*plant(function, None, dtype, large, seed), seed=seed).assert_ok()
