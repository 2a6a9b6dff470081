"""Importing the optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (package, module):
            raise
        message = f"{purpose} needs {package}, which is not installed: pip install {package}"
        raise ModuleNotFoundError(message, name=package) from None
