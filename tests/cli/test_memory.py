import json
import subprocess
import sys

import pytest

from attngrad.cli import main

GPT = "--layers 3 --heads 8 --width 1000 --batch 4 --length 1000 --attention plain"


def run(capsys, command, *more):
    status = main(["memory", *command.split(), *more])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


@pytest.mark.parametrize(("capacity", "status", "fits"), [("141gb", 0, True), ("112GB", 1, False), ("80GiB", 1, False)])
def test_json_and_exit_status(capsys, capacity, status, fits):
    result, text = run(capsys, f"--parameters 7B --capacity {capacity} --json")
    figures = json.loads(text)
    assert (result, figures["fits"], figures["parameters"]) == (status, fits, 7 * 10**9)
    assert figures["bytes"] == {"weights": 14e9, "gradients": 14e9, "optimizer": 84e9, "saved": 0, "peak": 112e9}


def test_the_report_from_formulas(capsys):
    status, text = run(capsys, f"{GPT} --capacity 3GB")
    assert status == 1
    for expected in (
        "Assumed: --precision mixed --optimizer adamw --target cuda",
        "blocks (3 × 192.00 MB)",
        "dS = A ⊙ (dA − dA·A)",
        "Peak, by length",
        "against 3.00 GB (2.79 GiB)",
        "Largest batch that fits at length 1,000: 2",
        "--batch 2 --accumulate",
        "Not counted: the allocator's slack, the CUDA context.",
    ):
        assert expected in text
    assert "Recomputation adds 15.2%" in run(capsys, f"{GPT} --recompute")[1]


def test_the_report_from_a_trace(capsys, tmp_path):
    config = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 6, "n_positions": 64, "vocab_size": 90}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, text = run(capsys, "--capacity 1GiB --tensors", str(tmp_path))
    assert status == 0
    for expected in "GPT2LMHeadModel", "--length 64", "transformer.h.* (6 ×", "h.*.mlp.c_fc", "Fits", "unverified":
        assert expected in text
    figures = json.loads(run(capsys, "--json", str(tmp_path))[1])
    assert figures["fits"] is None
    assert sum(figures["saved_by_layer"].values()) == figures["bytes"]["saved"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "exactly one way"),
        ("config.json --parameters 7e9", "exactly one way"),
        ("--layers 2 --width 64", "needs --heads too"),
        ("--layers 2 --heads 5 --width 64", "5 heads do not divide"),
        ("--parameters 1e99", "parameters is 1e+99"),
        ("--parameters inf", "parameters is inf"),
        ("--parameters 7e9 --batch 0", "batch is 0"),
        ("--parameters 7e9 --capacity 80", "with its unit"),
        ("missing.json", "no file or folder missing.json"),
    ],
)
def test_bad_input(capsys, command, message):
    status, text = run(capsys, command)
    assert status == 2
    assert message in text


def test_the_formulas_load_no_framework():
    program = f"from attngrad.cli import main; import sys; main({['memory', *GPT.split()]}); "
    program += "sys.exit(bool({'torch', 'transformers', 'numba'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
