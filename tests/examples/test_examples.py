import re
import runpy
from pathlib import Path

import torch

import attngrad.torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_worked_examples_print_the_known_values(capsys):
    runpy.run_path(str(EXAMPLES / "worked_examples.py"))
    printed = capsys.readouterr().out
    assert "dV = Aᵀ dO\n[[0.5 1. ]\n [0.5 1. ]]" in printed
    assert "0.021531338592" in printed


def test_fine_tuning_lowers_the_loss_of_a_tiny_gpt2(tmp_path, monkeypatch, capsys):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    torch.manual_seed(0)
    sizes = {"n_positions": 64, "n_embd": 128, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=4, **sizes)).save_pretrained(tmp_path)
    GPT2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1, "b": 2, "c": 3}, merges=[]).save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text("abc" * 50)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["finetune", "text.txt", "--model", ".", "--length", "40", "--output", "tuned"])
    try:
        runpy.run_path(str(EXAMPLES / "finetune_distilgpt2.py"))
        assert torch.nn.functional.scaled_dot_product_attention is attngrad.torch.scaled_dot_product_attention
    finally:
        attngrad.torch.unpatch()
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.8 * losses[0]
    assert (tmp_path / "tuned" / "model.safetensors").exists()
