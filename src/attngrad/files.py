"""Named arrays in .npz and .safetensors files."""

import os
import secrets
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

ARRAY_SUFFIXES = (".npz", ".safetensors")
_ZIP_DIRECTORY_ENTRY = b"PK\x01\x02"


def array_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in ARRAY_SUFFIXES:
        raise ValueError(f"{path} must end in .npz or .safetensors")
    return suffix


def read_arrays(path: Path) -> dict[str, NDArray]:
    """Every array in the file, in native byte order. Pickled objects are refused."""
    suffix = array_format(path)
    with path.open("rb") as file:  # opened for both formats, so that a missing file gives one kind of error
        try:
            arrays = _read_npz(file) if suffix == ".npz" else safetensors.numpy.load_file(path)
        except MemoryError as error:
            raise MemoryError(f"{path} describes an array that does not fit in memory: {error}") from error
        except AttributeError as error:  # safetensors looks each dtype up in NumPy
            raise ValueError(f"{path} holds a dtype that cannot be read: {error}") from error
        except Exception as error:  # zip, zlib and NumPy's header parser raise a dozen kinds
            cause = str(error) or type(error).__name__
            raise ValueError(f"{path} is truncated, damaged or not a {suffix} file of arrays: {cause}") from error
    if raw := [name for name, array in arrays.items() if array.dtype == np.dtype("V2")]:
        raise ValueError(f"{path} holds {raw[0]} as raw bytes, which is how .npz stores bfloat16; use .safetensors")
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def _read_npz(file: BinaryIO) -> dict[str, NDArray]:
    """`np.load` passes over each kind of damage that is refused here, and gives other arrays than were written."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name in arrays:
                raise ValueError(f"it holds {name} twice")
            if _ZIP_DIRECTORY_ENTRY in member.extra + member.comment:  # the directory has no checksum
                raise ValueError(f"the entry for {name} has swallowed those after it")
            with archive.open(member) as stream:
                try:
                    arrays[name] = np.lib.format.read_array(stream, allow_pickle=False)
                except ValueError as error:
                    raise ValueError(f"in {name}, {error}") from error
                if stream.read(1):  # a member's checksum is compared only at its end
                    raise ValueError(f"{name} is longer than its header says")
    return arrays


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
