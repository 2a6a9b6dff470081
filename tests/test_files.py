import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

from attngrad.files import read_arrays, replacing, write_arrays

ARRAYS = {"q": np.arange(600.0).reshape(20, 30).T, "mask": np.eye(3, dtype=bool), "step": np.array(7)}
both_formats = pytest.mark.parametrize("name", ["données.npz", "a.safetensors", "A.NPZ"])


@both_formats
def test_what_is_written_is_read_back(tmp_path, name):
    write_arrays(tmp_path / name, ARRAYS)
    arrays = read_arrays(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert arrays.keys() == ARRAYS.keys()
    for key, array in ARRAYS.items():
        assert_array_equal(arrays[key], array, strict=True)


@both_formats
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_named(tmp_path, name, share):
    path = tmp_path / name
    write_arrays(path, ARRAYS)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} is truncated"):
        read_arrays(path)


@both_formats
def test_a_missing_file_or_folder_is_named(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=name):
        read_arrays(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="no folder"):
        write_arrays(tmp_path / "absent" / name, ARRAYS)


@both_formats
def test_a_new_file_has_the_usual_permissions_and_a_replaced_one_keeps_its_own(tmp_path, name):
    path, usual = tmp_path / name, tmp_path / "usual"
    usual.touch()
    write_arrays(path, ARRAYS)
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    write_arrays(path, ARRAYS)
    assert path.stat().st_mode & 0o777 == 0o640


def test_other_formats_and_pickles_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.npz or \.safetensors"):
        read_arrays(tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", q=np.array([{}]))
    with pytest.raises(ValueError, match="pickle"):
        read_arrays(tmp_path / "a.npz")


def test_another_byte_order_is_made_native(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", q=np.arange(3, dtype=np.dtype(np.float32).newbyteorder()))
    assert_array_equal(read_arrays(tmp_path / "a.npz")["q"], np.arange(3, dtype=np.float32), strict=True)


def test_bfloat16_goes_to_and_from_pytorch_in_safetensors_only(tmp_path):
    path = tmp_path / "a.safetensors"
    safetensors.torch.save_file({"q": torch.tensor([1.5, -3]).bfloat16()}, path)
    arrays = read_arrays(path)
    assert_array_equal(arrays["q"], np.array([1.5, -3], ml_dtypes.bfloat16), strict=True)
    write_arrays(path, arrays)
    assert safetensors.torch.load_file(path)["q"].tolist() == [1.5, -3]
    with pytest.raises(ValueError, match="cannot hold bfloat16"):
        write_arrays(tmp_path / "a.npz", arrays)


def test_a_dtype_that_numpy_lacks_is_named(tmp_path):
    safetensors.torch.save_file({"q": torch.zeros(2, dtype=torch.float8_e4m3fn)}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match="float8"):
        read_arrays(tmp_path / "a.safetensors")


def test_a_failed_write_leaves_the_old_file_whole(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")

    def write_half():
        with replacing(path) as draft:
            draft.write_text("ne")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.txt", "old")]


def test_any_damaged_header_is_named(tmp_path):
    path = tmp_path / "arrays.npz"
    np.savez(path, q=np.ones((100, 100), np.float32))  # long, so that the header is parsed before the checksum fails
    whole = path.read_bytes()
    for at in range(whole.index(b"{'descr"), whole.index(b"}")):
        path.write_bytes(whole[:at] + b"[" + whole[at + 1 :])
        with pytest.raises(ValueError, match=r"arrays\.npz is truncated, damaged"):
            read_arrays(path)


@pytest.mark.parametrize(("old", "new"), [(b"<f8", b"<f4"), (b"(100, 100)", b"(100,  10)")])
def test_a_header_that_describes_less_than_its_array_is_refused(tmp_path, old, new):
    path = tmp_path / "a.npz"
    np.savez(path, q=np.ones((100, 100)))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="q is longer than its header says"):
        read_arrays(path)


def test_a_damaged_directory_does_not_drop_arrays(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, **ARRAYS)
    damaged = bytearray(path.read_bytes())
    damaged[damaged.index(b"PK\x01\x02") + 33] = 1  # the first entry now has a comment of 256 bytes
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match="entry for q has swallowed"):
        read_arrays(path)


@pytest.mark.parametrize(("member", "message"), [("q", "holds q twice"), ("notes.txt", r"in notes\.txt")])
def test_a_stray_member_is_named(tmp_path, member, message):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr(member, "some text")
    with pytest.raises(ValueError, match=message):
        read_arrays(tmp_path / "a.npz")


def test_bfloat16_that_numpy_saved_is_named(tmp_path):
    np.savez(tmp_path / "a.npz", q=np.ones(3, ml_dtypes.bfloat16))
    with pytest.raises(ValueError, match=r"holds q as raw bytes.*bfloat16; use \.safetensors"):
        read_arrays(tmp_path / "a.npz")
