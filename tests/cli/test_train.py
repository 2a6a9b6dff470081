import json
import signal
import unicodedata
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
import safetensors.numpy

from attngrad import nn
from attngrad.cli import main
from attngrad.files import read_arrays

TEXT = "the naïve café owner [bold]sings\n" * 40
SIZES = ["--layers", "1", "--heads", "2", "--width", "16", "--length", "12", "--batch", "5"]
CHECKPOINT = "checkpoint.safetensors"


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")

    def run(*flags, sizes=(*SIZES, "--steps", "8")):
        return main(["train", "text.txt", *sizes, *flags]), *capsys.readouterr()

    return run


def test_it_learns_a_text_and_samples_it(train, tmp_path, capsys):
    status, out, _ = train("--steps", "250", "--lr", "0.02", "--warmup", "10", "--json")
    assert status == 0
    assert json.loads(out)["val_loss"] < 0.3
    assert len(ElementTree.parse(tmp_path / "run/loss.svg").findall("{*}polyline")) == 2

    prompt = unicodedata.normalize("NFD", "the naïve")
    assert main(["sample", "run", "--prompt", prompt, "--length", "23", "--temperature", "0"]) == 0
    assert capsys.readouterr().out == "the naïve café owner [bold]sings\n"
    assert main(["sample", "run", "--length", "9", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["text"]) == 9
    assert main(["sample", "run", "--prompt", "the Zoo"]) == 2
    assert "never saw 'Z'" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fp32", "mixed"])
@pytest.mark.parametrize(("signals", "saved_step"), [(1, 5), (2, 3)], ids=["asked to stop", "cut off"])
def test_a_resumed_run_equals_an_unbroken_one(train, tmp_path, monkeypatch, precision, signals, saved_step):
    flags = "--dropout", "0.2", "--precision", precision, "--warmup", "2", "--eval-every", "3"
    train(*flags, "--out", "unbroken")
    update = nn.AdamW.step

    def interrupted(optimizer, *arguments):
        for _ in range(signals if optimizer.steps == 4 else 0):
            signal.raise_signal(signal.SIGINT)
        return update(optimizer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(nn.AdamW, "step", interrupted)
        assert train(*flags)[0] == 130
    assert len(read_arrays(tmp_path / "run" / CHECKPOINT)["history.losses"]) == saved_step
    status, out, _ = train("--resume", "--eval-every", "3", sizes=())
    assert status == 0
    assert "after 8 steps" in out
    np.testing.assert_equal(*(read_arrays(tmp_path / name / CHECKPOINT) for name in ("run", "unbroken")))


def test_a_run_is_replaced_only_on_request(train, tmp_path):
    train()
    before = (tmp_path / "run" / CHECKPOINT).read_bytes()
    for flags, message in [
        ((), "holds a run already"),
        (("--resume", "--width", "32"), "--width is 32, but the run in run has 16"),
        (("--resume", "--steps", "4"), "is at step 8"),
        (("--overwrite", "--heads", "5"), "not a multiple"),
        (("--resume", "--out", "elsewhere"), "no checkpoint in elsewhere"),
    ]:
        status, _, errors = train(*flags)
        assert status == 2
        assert message in errors
    (tmp_path / "text.txt").write_text(TEXT[::-1], "utf-8")
    assert "not the text that the run was trained on" in train("--resume")[2]
    assert (tmp_path / "run" / CHECKPOINT).read_bytes() == before
    assert train("--overwrite")[0] == 0
    assert json.loads(train("--resume", "--steps", "11", "--json")[1])["steps"] == 11


def test_resuming_takes_defaults_that_are_spelled_out(train):
    train("--heads", "2")
    assert train("--resume", "--heads", "2", "--kv-heads", "2", "--final-learning-rate", "1e-4")[0] == 0
    assert "--kv-heads is 1, but the run in run has 2" in train("--resume", "--heads", "2", "--kv-heads", "1")[2]


def test_a_prompt_is_read_as_the_text_was(train, tmp_path, capsys):
    (tmp_path / "text.txt").write_bytes("café\r\n".encode() * 99)
    train()
    assert main(["sample", "run", "--prompt", "cafe\u0301\r\n", "--length", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "café\n"


def test_how_the_text_was_saved_does_not_matter(train, tmp_path):
    expected = json.loads(train("--json")[1])["val_loss"]
    for text, encoding, flags in [
        (TEXT.replace("\n", "\r\n"), "utf-8-sig", ()),
        (unicodedata.normalize("NFD", TEXT), "utf-8", ()),
        (TEXT, "utf-16", ("--encoding", "utf-16")),
    ]:
        (tmp_path / "text.txt").write_bytes(text.encode(encoding))
        assert json.loads(train("--json", "--overwrite", *flags)[1])["val_loss"] == expected


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"", (), "text.txt is empty"),
        (b"a few words", (), "too short"),
        (TEXT.encode("latin-1"), (), "not utf-8 text"),
        (("plain words " * 9).encode("utf-16-le"), (), "NUL characters"),
        (TEXT.encode(), ("--encoding", "runic"), "no text encoding named 'runic'"),
        (TEXT.encode(), ("--steps", "0"), "steps is 0"),
        (TEXT.encode(), ("--dropout", "1.5"), "dropout is 1.5"),
        (TEXT.encode(), ("--layers", "9000", "--width", "16384"), "a step needs about"),
        (TEXT.encode(), ("--lr", "nan"), "learning_rate is nan"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_writes_nothing(train, tmp_path, content, flags, message):
    (tmp_path / "text.txt").write_bytes(content)
    status, _, errors = train(*flags)
    assert status == 2
    assert message in errors
    assert not (tmp_path / "run").exists()


def test_divergence_leaves_the_last_good_checkpoint(train):
    status, _, errors = train("--lr", "1e30", "--warmup", "0")
    assert status == 2
    assert "training diverged" in errors
    assert all(np.isfinite(array).all() for array in nn.Checkpoint.load("run").arrays.values())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "truncated"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum"),
        (lambda data: data.replace(b'heads\\": 2', b'heads\\": 4'), "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"7"'), "format version 7"),
        (lambda _: safetensors.numpy.save({"x": np.ones(2)}), "not a checkpoint"),
    ],
)
def test_a_damaged_checkpoint_is_named(train, tmp_path, capsys, damage, message):
    train()
    path = tmp_path / "run" / CHECKPOINT
    path.write_bytes(damage(path.read_bytes()))
    assert message in train("--resume")[2]
    assert main(["sample", "run"]) == 2
    assert message in capsys.readouterr().err
