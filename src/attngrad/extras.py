"""Importing the optional dependencies."""

import importlib
import re
import warnings
from types import ModuleType

# The extra that brings each package, and the oldest releases that the extras allow.
EXTRAS = {
    "torch": "torch",
    "transformers": "transformers",
    "jax": "jax",
    "triton": "triton",
    "flask": "lab",
    "waitress": "lab",
    "matplotlib": "plot",
}
OLDEST = {"torch": "2.11", "transformers": "5.17", "jax": "0.10", "triton": "3.6"}


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    package = module.partition(".")[0]
    try:
        _warn_if_old(importlib.import_module(package))
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"{purpose} needs {package}, which is not installed: {_how_to_install(package)}"
        raise ModuleNotFoundError(message, name=package) from None
    return importlib.import_module(module)


def _how_to_install(package: str) -> str:
    if package not in EXTRAS:
        return f"pip install {package}"
    extra = EXTRAS[package]
    packages = " ".join(name for name in EXTRAS if EXTRAS[name] == extra)
    limit = " (Linux only)" if package == "triton" else ""
    return f'pip install {packages}{limit}, or pip install ".[{extra}]" in a clone of attngrad'


def _warn_if_old(package: ModuleType) -> None:
    """pip checks a framework's version only if its extra was named, and most users have theirs already."""
    name = package.__name__
    if name in OLDEST and _release(package.__version__) < _release(OLDEST[name]):
        message = f"attngrad supports {name} {OLDEST[name]} and later, but {package.__version__} is installed"
        warnings.warn(message, RuntimeWarning, stacklevel=1)  # from one place, so that it is shown once


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
