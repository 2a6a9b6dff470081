import pytest

from attngrad.transformers import attention
from attngrad.transformers.mask import Mask


@pytest.fixture
def kernel_calls(monkeypatch):
    """The options of each call that reaches a kernel."""
    calls, attend = [], attention.attend

    def recording(*arguments):
        calls.append(arguments[-1])
        return attend(*arguments)

    monkeypatch.setattr(attention, "attend", recording)
    return calls


@pytest.fixture
def no_tables(monkeypatch):
    monkeypatch.setattr(Mask, "visible", lambda mask: pytest.fail("an L×L mask was built"))
