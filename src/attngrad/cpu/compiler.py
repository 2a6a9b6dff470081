"""Compiles Python functions to C entry points, once for each machine and version of the source.

Left to itself, Numba optimises a function and makes machine code of it again for each level of its callers, and for
each constant that it is passed. Here the parts of a kernel are only translated, and the whole is optimised once.
"""

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from attngrad import dropout
from attngrad.cpu import host


class _PartLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _WholeLibrary(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == binding.Linkage.linkonce_odr:
                function.linkage = binding.Linkage.internal  # lets LLVM drop unused arguments and error checks
        passes, builder = self._codegen._module_pass_manager(loop_vectorize=False, opt=3)
        passes.run(self._final_module, builder)


def compiled(function: Callable[..., Any], forceinline: bool = False) -> Any:
    """Like `numba.njit`, for a function that only other compiled code calls. It may not allocate arrays.

    The only default that its parameters may have is None.
    """

    @functools.cache
    def translate(arguments: tuple) -> Any:
        flags = compiler.Flags()
        flags.error_model, flags.forceinline, flags.nrt = "numpy", forceinline, False
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _PartLibrary(target.codegen(), function.__name__)
        return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library=library)

    def typer(_: Any, *arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        kinds = (numba.types.none if kind is None else numba.types.unliteral(kind) for kind in bound.args)
        part = translate(tuple(kinds))

        def lower(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
            context.add_linking_libs([part.library])
            return context.call_internal(builder, part.fndesc, part.signature, values)

        return part.signature, lower

    signature = inspect.signature(function)
    context = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    functools.update_wrapper(typer, function)
    typer.__dict__["__signature__"] = signature.replace(parameters=[context, *signature.parameters.values()])
    result = intrinsic(typer)
    result.py_func = function
    return result


inlined = functools.partial(compiled, forceinline=True)


def entry_point(function: Any, signature: Any, label: str, *, source: Any, announce: bool, **constants: Any) -> Any:
    """A cached `numba.cfunc` of `function`, with `constants` as its globals. `source` is the code that it calls.

    Numba's cache notices edits to the function's own file only, and processes that add variants of one function at the
    same time can mix up its index. So each variant, for each state of the source, is a function with its own name.
    """

    class Pipeline(compiler.Compiler):  # made only when the cache misses
        def __init__(self, typing: Any, target: Any, _: Any, *rest: Any) -> None:
            if announce:
                print(f"attngrad: compiling the {label} kernel for this CPU; later runs reuse it", file=sys.stderr)
            library = _WholeLibrary(target.codegen(), label)
            library.enable_object_caching()
            super().__init__(typing, target, library, *rest)

    variant = types.FunctionType(function.__code__, function.__globals__ | constants)
    fingerprint = _fingerprint(Path(inspect.getfile(source)).parent)
    variant.__qualname__ = f"{source.__module__}.{label}_{fingerprint}".replace(".", "_").replace(" ", "_")
    build = functools.partial(numba.cfunc, signature, pipeline_class=Pipeline, error_model="numpy", _nrt=False)
    try:
        return build(cache=True)(variant)
    except (RuntimeError, OSError):  # no folder can be written
        return build(cache=False)(variant)


@functools.cache
def _fingerprint(folder: Path) -> str:
    target = (numba.__version__, numba.config.CPU_NAME, host.FEATURES, numba.config.BOUNDSCHECK)
    digest = hashlib.sha256(repr(target).encode())
    for path in sorted({Path(dropout.__file__), *folder.glob("*.py"), *Path(__file__).parent.rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
