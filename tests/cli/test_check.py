import json
import sys

import ml_dtypes
import numpy as np
import pytest

from attngrad import reference
from attngrad.check import MISTAKES, right_gradients
from attngrad.cli import main
from attngrad.files import write_arrays

USERS_MODULE = """
import numpy as np
from tests.check.kernels import tiled

print("loading")
forward, backward = tiled("no scale")
right = tiled()[1]

def square():
    return lambda x: x**2, {"x": np.arange(4.0)}, lambda dout, x: {"x": x * dout}

def broken():
    raise KeyError("oops")
"""
QUICK = ["--dtypes", "float32", "--head-sizes", "8", "--skip", "dropout", "hard cases"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "users_kernel.py").write_text(USERS_MODULE)
    yield tmp_path
    sys.modules.pop("users_kernel", None)


def dump(backward=right_gradients, dtype=np.float32):
    q, k, v, dout = np.random.default_rng(0).normal(size=(4, 2, 3, 9, 5)).astype(dtype).astype(np.float32)
    steps = reference.attention_forward(q, k, v, causal=True)
    results = {"out": steps.O} | {f"d{name}": x for name, x in backward(dout, steps).items()}
    return {name: x.astype(dtype) for name, x in ({"q": q, "k": k, "v": v, "dout": dout} | results).items()}


@pytest.mark.parametrize(("name", "dtype"), [("a.npz", np.float32), ("a.safetensors", ml_dtypes.bfloat16)])
def test_a_file(name, dtype, folder, capsys):
    write_arrays(folder / name, dump(dtype=dtype))
    assert main(["check", name, "--causal"]) == 0
    assert capsys.readouterr().out.startswith("OK: out, q, k, v")
    assert main(["check", name]) == 1
    assert "are the options, the layout" in capsys.readouterr().out

    write_arrays(folder / name, dump(MISTAKES["dk-not-transposed"].backward, dtype))
    assert main(["check", name, "--causal", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["wrong"], report["diagnoses"][0]["name"]) == (False, ["k"], "dk-not-transposed")
    assert main(["check", name, "--causal", "--heat-map"]) == 1
    assert "█" in capsys.readouterr().out


def test_a_file_in_another_layout_and_widened_from_bfloat16():
    np.savez("a.npz", **{name: x.astype("f").swapaxes(1, 2) for name, x in dump(dtype=ml_dtypes.bfloat16).items()})
    assert main(["check", "a.npz", "--causal", "--layout", "blhd"]) == 1
    assert main(["check", "a.npz", "--causal", "--layout", "blhd", "--dtype", "bfloat16"]) == 0


def test_raw_bits_are_not_cast_as_numbers(capsys):
    arrays = dump(dtype=np.float16)
    np.savez("a.npz", **arrays | {"k": arrays["k"].view(np.uint16)})
    assert main(["check", "a.npz", "--causal", "--dtype", "float16"]) == 2
    assert "k has dtype uint16" in capsys.readouterr().err


def test_an_attention_function(capsys):
    assert main(["check", "users_kernel:forward", "--backward", "users_kernel:backward", "--json", *QUICK]) == 1
    assert json.loads(capsys.readouterr().out)["diagnoses"][0]["name"] == "scale-missing"
    assert main(["check", "users_kernel.py:forward", "--backward", "users_kernel:right", *QUICK]) == 0


def test_any_function(capsys):
    assert main(["check", "users_kernel:square"]) == 1
    assert "0.5 times the right one" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["users_kernel"], "neither MODULE:FUNCTION nor a file"),
        (["users_kernel:absent"], "cannot load users_kernel:absent"),
        (["json.py:loads"], "another module is already called json"),
        (["users_kernel:broken"], "raised KeyError"),
        (["users_kernel:forward", "--causal"], "--causal cannot be used with a function"),
        (["users_kernel:square", "--strict"], "--strict cannot be used"),
        (["absent.npz"], "No such file"),
        (["inputs.npz"], "holds no result"),
        (["inputs.npz", "--device", "cuda"], "--device cannot be used with a file"),
    ],
)
def test_bad_input(argv, message, folder, capsys):
    (folder / "json.py").touch()
    np.savez("inputs.npz", **dict.fromkeys(("q", "k", "v", "dout"), np.ones((2, 3))))
    assert main(["check", *argv]) == 2
    assert message in capsys.readouterr().err


def test_a_file_without_a_head_axis_keeps_its_batch(folder):
    rng = np.random.default_rng(0)
    q, k, v, dout = rng.standard_normal((4, 3, 1, 9, 5), np.float32)
    bias, key_mask = rng.standard_normal((3, 1, 9, 9), np.float32), rng.random((3, 9)) < 0.7
    steps = reference.attention_forward(q, k, v, bias=bias, key_mask=key_mask, dropout=0.5, seed=1)
    back = reference.attention_backward(dout, steps)
    arrays = {"q": q, "k": k, "v": v, "dout": dout, "bias": bias, "out": steps.O, "dk": back.dK, "dbias": back.dbias}
    write_arrays(folder / "a.npz", {name: x[:, 0] for name, x in arrays.items()} | {"key_mask": key_mask})
    assert main(["check", "a.npz", "--layout", "bld", "--dropout", "0.5", "--seed", "1"]) == 0
