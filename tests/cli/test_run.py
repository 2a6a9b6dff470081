import json

import ml_dtypes
import numpy as np
import pytest

import attngrad
from attngrad import bench
from attngrad.cli import main
from attngrad.files import read_arrays, write_arrays
from tests.conformance.cases import Case, Shape
from tests.conformance.judge import assert_accurate

SHAPE = Shape(batch=(2,), heads=2, key_heads=1, queries=12, keys=12)


def arrays(*options, dtype=np.float32):
    return Case("run", SHAPE, options).build(dtype)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder where in.npz holds the given arrays. Returns its status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(flags, stored=None):
        if stored is not None:
            np.savez("in.npz", **stored)
        status, printed = main(["run", *flags.split()]), capsys.readouterr()
        return status, printed.err if status == 2 else printed.out  # a first compile is announced on stderr

    return run


def test_the_example_is_checked_timed_and_weighed(run, monkeypatch):
    monkeypatch.setattr("attngrad.cli.run.EXAMPLE", bench.Case(1, 2, 100, 8))
    status, printed = run("--causal")
    assert status == 0
    assert all(text in printed for text in ("causal", "GFLOP/s", "27.20 kB", "99.20 kB", "Agrees"))


@pytest.mark.parametrize(("suffix", "dtype"), [("npz", np.float32), ("safetensors", ml_dtypes.bfloat16)])
def test_a_file_with_every_option_gives_a_file_of_results(run, tmp_path, suffix, dtype):
    stored = arrays("mask", "bias", "key_mask", "segments", "alibi", "sinks", dtype=dtype)
    write_arrays(tmp_path / f"in.{suffix}", {name.upper(): array for name, array in stored.items()})
    flags = "--scale 0.3 --causal --window 5 none --q-offset 1 --softcap 4 --dropout 0.2 --seed 9"
    status, printed = run(f"in.{suffix} --output out.{suffix} --json {flags}")
    assert (status, json.loads(printed)["agrees"]) == (0, True)
    options = {"scale": 0.3, "window": (5, 0), "q_offset": 1, "softcap": 4, "dropout": 0.2, "seed": 9}
    assert_accurate(read_arrays(tmp_path / f"out.{suffix}"), stored | options)


def test_a_wrong_kernel_is_a_negative_verdict(run, monkeypatch):
    backward = attngrad.attention_backward
    monkeypatch.setattr(attngrad, "attention_backward", lambda dout, saved: backward(1.001 * dout, saved))
    status, printed = run("in.npz", arrays())
    assert (status, "DIFFERS" in printed) == (1, True)


def test_a_large_call_is_run_and_counted_without_the_reference(run, monkeypatch):
    monkeypatch.setattr("attngrad.cli.run.MAX_CHECKED_SCORES", 200)
    status, printed = run("in.npz --causal --json", arrays())
    figures = json.loads(printed)
    assert (status, figures["agrees"], figures["plain"]["seconds"]) == (0, None, None)
    assert figures["fused"]["gflops"] * figures["fused"]["seconds"] * 1e9 == pytest.approx(4 * 78 * (8 * 12 + 6 * 9))


def test_nan_in_the_inputs_is_reported_as_such(run):
    stored = arrays()
    stored["q"][0, 0, 0, 0] = np.nan
    status, printed = run("in.npz", stored)
    assert (status, "inputs hold NaN" in printed) == (0, True)


def test_values_that_overflow_the_allowance_are_not_said_to_agree(run):
    stored = arrays(dtype=np.float64)
    status, printed = run("in.npz --json", stored | {"v": 1e160 * stored["v"]})
    assert (status, json.loads(printed)["agrees"]) == (0, None)


@pytest.mark.parametrize(
    ("shape", "status"), [((0, 2, 100, 8), 0), ((2, 2, 0, 8), 0), ((0, 2, 2**20, 8), 2), ((2**30, 2, 0, 8), 2)]
)
def test_empty_arrays_run_unless_their_other_axes_are_very_long(run, shape, status):
    result, printed = run("in.npz", dict.fromkeys(("q", "k", "v", "dout"), np.zeros(shape, np.float32)))
    assert (result, "very long axes" in printed) == (status, status == 2)


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        ("absent.npz", {}, "absent.npz"),
        ("in.npz", {"dout": None}, "lacks dout"),
        ("in.npz", {"masks": np.ones(1)}, "holds masks"),
        ("in.npz", {"mask ": np.ones(1)}, "holds 'mask '"),
        ("in.npz", {"causal": np.array(True)}, "as flags"),
        ("in.npz", {"Q": np.ones(1)}, "letter case"),
        ("in.npz", {"dout": np.ones(3)}, "dout has shape (3,)"),
        ("in.npz", {"v": np.ones((2, 1, 13, 9), np.float32)}, "12 keys but v has 13"),
        ("in.npz --dropout 0.1", {}, "needs --seed"),
        ("in.npz --output in.npz", {}, "would replace the inputs"),
        ("in.npz --output out.txt", {}, "must end in"),
    ],
)
def test_bad_input_is_named(run, flags, change, message):
    status, printed = run(flags, {name: x for name, x in (arrays() | change).items() if x is not None})
    assert status == 2
    assert message in printed
