"""A training run in one safetensors file: weights, the optimiser's state, the losses, and how it was set up."""

import hashlib
import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors
from numpy.typing import NDArray

from attngrad.files import read_arrays, write_arrays
from attngrad.nn.gpt import GPT, GPTConfig
from attngrad.nn.layer import named
from attngrad.nn.text import Alphabet
from attngrad.nn.trainer import Recipe, Trainer

FILE_NAME = "checkpoint.safetensors"
FORMAT, VERSION = "attngrad-gpt", 1


@dataclass(frozen=True, eq=False)
class Checkpoint:
    config: GPTConfig
    recipe: Recipe
    alphabet: Alphabet
    text_digest: str
    arrays: dict[str, NDArray]

    @classmethod
    def of(cls, trainer: Trainer, alphabet: Alphabet) -> Self:
        """Shares the trainer's arrays: save it before the next step."""
        history = {
            "losses": np.array(trainer.losses, np.float64),
            "held_out_steps": np.array(list(trainer.held_out_losses), np.int64),
            "held_out_losses": np.array(list(trainer.held_out_losses.values()), np.float64),
        }
        arrays = named({"model": trainer.model.params, "optimizer": trainer.optimizer.state, "history": history})
        return cls(trainer.model.config, trainer.recipe, alphabet, _digest(trainer), arrays)

    def save(self, folder: str | Path) -> None:
        """Replaces the folder's checkpoint in one step, so a crash leaves the last one whole."""
        run = {"config": asdict(self.config), "recipe": asdict(self.recipe), "text_digest": self.text_digest}
        description = json.dumps(run | {"alphabet": self.alphabet.characters}, default=np.generic.item)
        metadata = {"format": FORMAT, "version": str(VERSION), "run": description}
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_arrays(Path(folder, FILE_NAME), self.arrays, metadata | {"crc32": _checksum(description, self.arrays)})

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        path = Path(folder) if Path(folder).is_file() else Path(folder, FILE_NAME)
        if not path.is_file():
            raise FileNotFoundError(f"there is no checkpoint in {folder} (no {FILE_NAME})")
        arrays = read_arrays(path)
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError(f"{path} is damaged, or is not a checkpoint of `attngrad train`")
        if metadata.get("version") != str(VERSION):
            raise ValueError(f"{path} has format version {metadata.get('version')}; this attngrad reads {VERSION}")
        if metadata.get("crc32") != _checksum(metadata.get("run", ""), arrays):
            raise ValueError(f"{path} is damaged: its contents do not match their checksum")
        run = json.loads(metadata["run"])
        config, recipe = GPTConfig(**run["config"]), Recipe(**run["recipe"])
        return cls(config, recipe, Alphabet(run["alphabet"]), run["text_digest"], arrays)

    @property
    def dtype(self) -> np.dtype:
        return self.arrays["model.tokens.W"].dtype

    def model(self) -> GPT:
        model = GPT(self.config, dtype=self.dtype)
        model.params.update({name: self.arrays[f"model.{name}"] for name in model.params})
        return model

    def trainer(self, tokens: NDArray) -> Trainer:
        """The run as it stood, given the tokens that it was trained on."""
        trainer, arrays = Trainer(self.model(), tokens, self.recipe), self.arrays
        if _digest(trainer) != self.text_digest:
            raise ValueError("this is not the text that the run was trained on")
        for name, array in trainer.optimizer.state.items():
            array[...] = arrays[f"optimizer.{name}"]
        trainer.losses = arrays["history.losses"].tolist()
        trainer.optimizer.steps = len(trainer.losses)
        steps, losses = arrays["history.held_out_steps"].tolist(), arrays["history.held_out_losses"].tolist()
        trainer.held_out_losses = dict(zip(steps, losses, strict=True))
        return trainer


def _digest(trainer: Trainer) -> str:
    digest, dtype = hashlib.sha256(), np.min_scalar_type(trainer.model.config.vocab)
    for tokens in trainer.training_tokens, trainer.held_out:
        digest.update(np.ascontiguousarray(tokens, dtype).data)
    return digest.hexdigest()


def _checksum(description: str, arrays: dict[str, NDArray]) -> str:
    """safetensors notices a truncated file, but not a changed byte."""
    crc = zlib.crc32(description.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype.name} {array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"
