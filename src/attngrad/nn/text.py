"""Text as tokens, one a character."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """The same text whatever the file's line ends, byte-order mark or way of spelling accents."""
    advice = "save it as UTF-8, or name its encoding with --encoding"
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}); {advice}") from None
    except LookupError:
        raise ValueError(f"there is no text encoding named {encoding!r}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is binary or not {encoding}; {advice}")
    if not text.strip():
        raise ValueError(f"{path} is empty" if not text else f"{path} is empty but for white space")
    return normalized(text)


def normalized(text: str) -> str:
    """With one spelling of accents and of line ends."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True)
class Alphabet:
    """Token i is `characters[i]`."""

    characters: str  # in order of code point

    @classmethod
    def of(cls, text: str) -> Self:
        return cls("".join(sorted(set(text))))

    def encode(self, text: str) -> NDArray:
        if unknown := sorted(set(text) - set(self.characters)):
            raise ValueError(
                f"the model never saw {', '.join(map(repr, unknown[:10]))}; it knows {self.characters!r:.200}"
            )
        tokens = np.zeros(ord(self.characters[-1]) + 1, np.min_scalar_type(len(self.characters)))
        tokens[_code_points(self.characters)] = np.arange(len(self.characters))
        return tokens[_code_points(text)]


def _code_points(text: str) -> NDArray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
