"""Where the Triton kernels run in tests: on a GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses

import torch
import triton.language as tl
from triton.runtime import interpreter

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _trim_interpreter():
    """Drops work that changes no result and takes most of the interpreter's time."""
    patch_language = interpreter._patch_lang

    def patch_once(function):  # it runs on every call of a helper, not only at a launch
        modules = [value for value in map(function.__globals__.get, ("tl", "core")) if value in (tl, tl.core)]
        patched = modules and not any(tl.core.is_builtin(module.load) for module in modules)
        return interpreter._LangPatchScope() if patched else patch_language(function)

    interpreter._patch_lang = patch_once
    builder = interpreter.interpreter_builder  # it computes overflow checks, then asserts them only when debugging
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # It copies tensors to the host and back, and confuses two storages that begin at one address.
    interpreter.GridExecutor._init_args_hst = lambda self, arguments, keywords: (arguments, keywords)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


if DEVICE == "cpu":
    _trim_interpreter()
