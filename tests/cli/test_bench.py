import json

import pytest

from attngrad.bench import GROUPS, Case
from attngrad.bench.groups import Entry, Group
from attngrad.cli import main


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr("attngrad.bench.measurement._MATRIX_SIZE", 64)


def test_a_case_of_ones_own_as_json_and_a_chart(capsys, tmp_path):
    chart = tmp_path / "speed.svg"
    flags = "--shape 1 2 24 8 --causal --peers numpy --seconds 0 --json --chart"
    assert main(["bench", *flags.split(), str(chart)]) == 0
    (measured,) = json.loads(capsys.readouterr().out)["groups"]["own"]["cases"]
    assert measured["case"] == "1×2×24×8 causal"
    assert measured["gflops"] == pytest.approx(14 * 2 * 300 * 8 / measured["seconds"] / 1e9)
    assert measured["peers"]["numpy"]["speedup"] > 0
    assert "1×2×24×8 causal" in chart.read_text(encoding="utf-8")


def test_the_table_names_each_missed_target(capsys, monkeypatch):
    case = Case(1, 2, 16, 16)
    entries = [Entry(case, speedup=1e6, limit_share=1e9, twin=case, twin_cost=1e-6), Entry(case, speedup=1e-6)]
    monkeypatch.setitem(GROUPS, "tiny", Group("a tiny call", entries, mean_speedup=2))
    assert main(["bench", "tiny", "--peers", "torch", "--seconds", "0"]) == 0
    printed = capsys.readouterr().out
    (miss,) = [line for line in printed.splitlines() if "misses" in line]
    assert all(target in miss for target in ("PyTorch", "of the limit", "twin"))
    assert "geometric mean" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("fastest", "no group 'fastest'"),
        ("--causal", "add --shape"),
        ("--shape 1 0 8 8", "heads is 0"),
        ("--shape 1 4 8 8 --key-heads 3 --seconds 0", "not a multiple"),
        ("--chart speed.doc", "must end in"),
    ],
)
def test_bad_input_is_named(capsys, flags, message):
    assert main(["bench", *flags.split()]) == 2
    assert message in capsys.readouterr().err
