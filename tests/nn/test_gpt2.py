import json

import numpy as np
import pytest

from attngrad import nn
from attngrad.files import read_arrays, write_arrays
from attngrad.nn.gpt2 import from_gpt2_names
from tests.nn.helpers import batch, distance


def saved_gpt2(folder, **settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_positions": 9, "n_layer": 2, "n_head": 3, "n_embd": 12}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **settings)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "settings",
    [{}, {"tie_word_embeddings": False, "n_inner": 20, "activation_function": "relu", "layer_norm_epsilon": 0.1}],
    ids=["usual", "unusual"],
)
def test_loss_and_gradients_equal_transformers(tmp_path, settings):
    theirs, tokens = saved_gpt2(tmp_path, **settings), batch()[0]
    ids = pytest.importorskip("torch").tensor(tokens)
    loss = theirs(ids, labels=ids).loss
    loss.backward()
    expected = from_gpt2_names({name: parameter.grad.numpy() for name, parameter in theirs.named_parameters()})

    model = nn.load_gpt2(tmp_path)
    assert model.forward(tokens[:, :-1], tokens[:, 1:]) == pytest.approx(loss.item(), abs=1e-5)
    _, grads = model.backward()
    assert grads.keys() == expected.keys()
    for name, gradient in grads.items():
        if name.endswith("bk"):  # it moves all of a row's scores alike, so its gradient is 0
            assert abs(gradient).max() < 1e-6
        else:
            assert distance(gradient, expected[name]) < 1e-4, name


def test_what_it_cannot_know_or_do_is_refused(tmp_path):
    saved_gpt2(tmp_path)
    with pytest.raises(ValueError, match="layers is 5, but the weights have 2"):
        nn.load_gpt2(tmp_path, layers=5)
    (tmp_path / "config.json").write_text(json.dumps({"scale_attn_by_inverse_layer_idx": True}), "utf-8-sig")
    with pytest.raises(ValueError, match="scale_attn_by_inverse_layer_idx"):
        nn.load_gpt2(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"n_layer": 3}))
    with pytest.raises(ValueError, match="n_layer to 3, but the weights have 2"):
        nn.load_gpt2(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match="pass heads"):
        nn.load_gpt2(tmp_path)
    assert nn.load_gpt2(tmp_path / "model.safetensors", heads=3).config.heads == 3
    write_arrays(tmp_path / "model.safetensors", {"other": np.ones(2)})
    with pytest.raises(ValueError, match=r"has no wte\.weight"):
        nn.load_gpt2(tmp_path)


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("wte.weight", lambda x: x * np.nan, "holds NaN"),
        ("wpe.weight", np.ravel, r"has shape \(108,\)"),
        ("h.0.attn.c_attn.bias", lambda x: x[1:], r"has shape \(35,\)"),
        ("h.1.mlp.c_fc.weight", lambda x: x.astype(np.int8), "has dtype int8"),
    ],
)
def test_a_bad_array_is_named(tmp_path, name, spoil, cause):
    saved_gpt2(tmp_path)
    arrays = read_arrays(tmp_path / "model.safetensors")
    write_arrays(tmp_path / "bad.safetensors", arrays | {f"transformer.{name}": spoil(arrays[f"transformer.{name}"])})
    with pytest.raises(ValueError, match=f"{name} .*{cause}"):
        nn.load_gpt2(tmp_path / "bad.safetensors")
