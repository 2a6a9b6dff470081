"""The traced ledger beside real steps on the CPU, and the time and memory that `attngrad memory` takes.

Run from the repository's root: python -m benchmarks.memory [accuracy | hub | speed]. `hub` downloads configs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
OPTIONS = {"sdpa": {}, "plain": {"attention": "plain"}, "bf16": {"precision": "bf16"}}
OPTIONS |= {"autocast": {"precision": "autocast"}}
HUB_MODELS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
HUB_MODELS += "google-bert/bert-base-uncased", "google/vit-base-patch16-224", "microsoft/resnet-50"


def errors(config, **options):
    from attngrad.memory import account
    from tests.memory.families import real_model, real_step

    ledger = account(config, **{"precision": "fp32", "target": "cpu"} | options)
    real = real_step(real_model(config, ledger.plan), ledger.plan)
    return f"{ledger.saved / real.saved - 1:+8.2%} {ledger.peak / real.peak - 1:+7.2%}"


def accuracy():
    from tests.memory.families import BATCH, FAMILIES, LENGTH, small_config

    print(f"{'error in saved bytes and peak':34}", *(f"{name:>16}" for name in OPTIONS))
    for family in FAMILIES:
        row = (errors(small_config(family), batch=BATCH, length=LENGTH, **options) for options in OPTIONS.values())
        print(f"{family:34}", *row, flush=True)


def hub():
    from attngrad.memory.configs import load_config

    for name in HUB_MODELS:
        print(f"{name:38}", errors(load_config(name), batch=2, length=256), flush=True)


def speed():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        for command in (
            "--parameters 70e9 --capacity 80GB",
            "--layers 80 --heads 64 --width 8192 --capacity 80GB",
            "CONFIG --json",
            "CONFIG --batch 4 --length 4096 --capacity 80GB",
        ):
            words = [folder if word == "CONFIG" else word for word in command.split()]
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", "attngrad", "memory", *words], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert os.waitstatus_to_exitcode(status) in (0, 1)
            print(f"{command:54}{time.perf_counter() - start:6.2f} s {usage.ru_maxrss / 1000:5.0f} MB", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, hub, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="accuracy")
    parts[parser.parse_args().part]()
