import re
import sys
import tomllib
import types
from pathlib import Path

import pytest

from attngrad.extras import EXTRAS, OLDEST, require


def test_the_tables_agree_with_the_declared_extras():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    declared = {
        extra: dict(re.match(r"(\w+)>=([\d.]+)", line).groups() for line in lines)
        for extra, lines in project["optional-dependencies"].items()
    }
    assert {name for packages in declared.values() for name in packages} == set(EXTRAS)
    assert all(name in declared[extra] for name, extra in EXTRAS.items())
    assert {name: declared[EXTRAS[name]][name] for name in OLDEST} == OLDEST


@pytest.mark.parametrize(
    ("module", "advice"),
    [
        ("flask", 'pip install flask waitress, or pip install ".[lab]"'),
        ("matplotlib.figure", 'pip install matplotlib, or pip install ".[plot]"'),
        ("triton", "pip install triton (Linux only)"),
        ("huggingface_hub", "pip install huggingface_hub"),
    ],
)
def test_a_missing_package_says_how_to_install_it(module, advice, monkeypatch):
    package = module.partition(".")[0]
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=re.escape(f"This needs {package}, which is not installed: {advice}")):
        require(module, "This")


def test_a_broken_package_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "half_installed.py").write_text("import its_lost_part")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="No module named 'its_lost_part'"):
        require("half_installed", "This")


@pytest.mark.parametrize(
    ("version", "old"), [("2.9.1+cpu", True), ("1.13.0", True), ("2.11.0a0+git1234", False), ("3.0.0", False)]
)
def test_an_old_framework_is_named(version, old, monkeypatch, recwarn):
    torch = types.ModuleType("torch")
    torch.__version__ = version
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert require("torch", "This") is torch
    expected = [f"attngrad supports torch 2.11 and later, but {version} is installed"] if old else []
    assert [str(warning.message) for warning in recwarn] == expected
