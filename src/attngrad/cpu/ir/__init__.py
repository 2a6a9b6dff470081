"""The only code that writes LLVM IR: it gives Numba explicit vectors, so that the kernels can be ordinary Python."""
