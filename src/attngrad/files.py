"""Named arrays in .npz and .safetensors files."""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray


def array_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in (".npz", ".safetensors"):
        raise ValueError(f"{path} must end in .npz or .safetensors")
    return suffix


def read_arrays(path: Path) -> dict[str, NDArray]:
    """Every array in the file, in native byte order. Pickled objects are refused."""
    suffix = array_format(path)
    with path.open("rb") as file:  # opened for both formats, so that a missing file gives one kind of error
        try:
            if suffix == ".safetensors":
                return safetensors.numpy.load_file(path)
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = {name: np.asarray(archive[name]) for name in archive.files}
        except MemoryError as error:
            raise MemoryError(f"{path} describes an array that does not fit in memory: {error}") from error
        except AttributeError as error:  # safetensors looks each dtype up in NumPy
            raise ValueError(f"{path} holds a dtype that cannot be read: {error}") from error
        except Exception as error:  # zip, zlib and NumPy's header parser raise a dozen kinds
            raise ValueError(f"{path} is truncated, damaged or not a {suffix} file of arrays: {error}") from error
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def write_arrays(path: Path, arrays: Mapping[str, NDArray], metadata: dict[str, str] | None = None) -> None:
    """Only .safetensors holds metadata and bfloat16."""
    check_destination(path, arrays.values())
    if array_format(path) == ".safetensors":
        dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        with replacing(path) as draft:
            safetensors.numpy.save_file(dense, draft, metadata)
        return
    if metadata:
        raise ValueError(f"{path}: .npz cannot hold metadata; use .safetensors")
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def check_destination(path: Path, arrays: Iterable[NDArray | None]) -> None:
    """What would stop `write_arrays` with arrays of these dtypes, to be found before the work is done."""
    if array_format(path) == ".npz" and any(x is not None and x.dtype == ml_dtypes.bfloat16 for x in arrays):
        raise ValueError(f"{path}: .npz cannot hold bfloat16; use .safetensors")
    check_folder(path)


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path` in one step: a crash leaves the old file whole."""
    check_folder(path)
    draft = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode  # the old file's permissions, or a new file's
        draft.chmod(0o600)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
