"""Compiles a subroutine only as a part of its callers. This uses numba's private parts.

numba would optimise each function and make machine code of it, and then do both again in every
caller. That takes a quarter of its time. It also leaves two copies, which may order their sums
differently: the process that compiles would run one, and a process that loads the cache the other.
"""

from typing import Any

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class SubroutineCompiler(Compiler):  # type: ignore[misc]
    """numba's usual passes, whose result goes to a library that is only linked into others."""

    def __init__(self, typing_context: Any, target: Any, library: Any, *arguments: Any) -> None:
        library = _LinkedLibrary(target.codegen(), "subroutine")
        super().__init__(typing_context, target, library, *arguments)


class _LinkedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Keeps a subroutine's LLVM code for its callers to link."""

    def _optimize_final_module(self) -> None:
        """Leave that to the caller."""

    def _finalize_final_module(self) -> None:
        """Keep a copy for linking, and load only the global variables, which numba writes to."""
        self._shared_module = self._final_module.clone()
        for function in self._shared_module.functions:
            if not function.is_declaration and function.linkage == Linkage.external:
                function.linkage = Linkage.linkonce_odr  # Several callers may each have it.
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = Linkage.available_externally  # No machine code is made.
        super()._finalize_final_module()
