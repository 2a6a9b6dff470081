import json

import huggingface_hub
import pytest

from attngrad.memory import account
from attngrad.memory.configs import load_config, make_config, model_class

FIELDS = {
    "model_type": "mistral",
    "_name_or_path": "modèle",
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 70,
}


def saved(folder, text, encoding="utf-8"):
    (folder / "config.json").write_bytes(text.encode(encoding))
    return folder / "config.json"


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_as_windows_saves_it(tmp_path, encoding, line_end):
    text = json.dumps(FIELDS, indent=2, ensure_ascii=False).replace("\n", line_end)
    assert account(saved(tmp_path, text, encoding)).as_dict() == account(FIELDS).as_dict()


def test_a_folder_or_a_hub_name(tmp_path, monkeypatch):
    path = saved(tmp_path, json.dumps(FIELDS))
    files = {("someone/model", "config.json"): str(path)}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *name: files[name])
    assert load_config(tmp_path).hidden_size == load_config("someone/model").hidden_size == 48
    with pytest.raises(OSError, match="no file or folder, and the hub gave no config"):
        load_config("someone/else")
    with pytest.raises(FileNotFoundError, match="there is no file or folder"):
        load_config("missing.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "llama",', "not valid JSON.* line 1"),
        ("", "not valid JSON"),
        ("[1]", "no model_type"),
        ({"model_type": "nonesuch"}, "model type 'nonesuch', which is unknown"),
        ({"hidden_size": 50}, "width of 50, which its 4 heads do not divide"),
        ({"model_type": "llama", "hidden_size": 50}, "50.*4"),
        ({"num_key_value_heads": 3}, "3 key-value heads do not divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers = 1000000000"),
        ({"num_attention_heads": 0}, "num_attention_heads = 0"),
        ({"vocab_size": -1}, "vocab_size = -1"),
        ({"text_config": {"hidden_size": 10**12}}, "hidden_size = 1000000000000"),
        ({"intermediate_size": 10**14}, "the limit is"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_labels": 10**9}, "num_labels = 1000000000"),
        ({"model_type": "albert", "num_hidden_groups": 10**9}, "num_hidden_groups = 1000000000"),
        ({"eos_token_id": 2**63}, "eos_token_id = 9223372036854775808"),
        ({"architectures": "MistralModel"}, "architectures = 'MistralModel'; expected a list"),
        ({"quantization_config": 4}, "quantization_config = 4; expected an object"),
        ({"hidden_act": "sulu"}, r"KeyError: 'sulu'\n  in MistralMLP: .*config\.hidden_act"),
        pytest.param(
            '{"model_type": "llama", "config": ' * 900 + "{}" + "}" * 900, "nested too deeply|recursion", id="deep"
        ),
    ],
)
def test_a_bad_config_is_refused_by_its_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        account(saved(tmp_path, text if isinstance(text, str) else json.dumps(FIELDS | text)))


@pytest.mark.parametrize("value", [2.5, True, "x"])
def test_a_stray_field_that_is_no_count_does_not_limit_the_length(value):
    assert account(FIELDS | {"max_target_positions": value}).as_dict() == account(FIELDS).as_dict()


def test_a_head_dim_of_zero_is_left_for_the_family_to_judge():
    assert make_config({"model_type": "gpt2", "head_dim": 0}).head_dim == 0


def test_code_that_a_config_names_is_never_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    saved(tmp_path, json.dumps(FIELDS | remote | {"model_type": "custom"}))
    with pytest.raises(ValueError, match="needs remote code"):
        account(tmp_path)
    saved(tmp_path, json.dumps(FIELDS | remote | {"architectures": ["pipeline"], "attn_implementation": "a/kernel"}))
    assert load_config(tmp_path)._attn_implementation is None
    assert model_class(load_config(tmp_path)).__name__ == account(tmp_path).model.description == "MistralForCausalLM"
    assert not (tmp_path / "ran").exists()
