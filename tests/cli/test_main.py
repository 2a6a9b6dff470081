import io
import sys

import pytest

from attngrad.cli import main


@pytest.mark.parametrize("encoding", ["cp1252", "cp932", "ascii"])
def test_signs_that_the_output_lacks_are_escaped(encoding, monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", output)
    assert main(["memory", "--layers", "2", "--heads", "2", "--width", "64"]) == 0
    output.seek(0)
    assert r"dK = dS\u1d40 Q" in output.read()
