"""The errors of a solve. Those that the input causes derive from `ValueError`."""

from typing import Any

from formulations.errors import InputError


class DeclarationError(InputError):
    """A formulation or cvxpy problem is not a convex problem that the toolkit can read."""


class IndefiniteKernelError(InputError):
    """The kernel matrix has a negative `eigenvalue`, with `direction` as its eigenvector.

    `eigenvalue` is the least curvature on the directions that the dual allows. Past 1,000 rows it
    is only an upper bound on that: the curvature along `direction`.
    """

    by_rounding: bool = False
    """Whether the few digits of its entries explain that."""


class TooLargeError(InputError):
    """The request needs `size` bytes for one matrix, more than the memory limit."""


class NotCertifiedError(InputError):
    """No point passed the certificate. `best` is the closest one."""


class BackendError(RuntimeError):
    """A backend gave no usable point for a problem that may well have a solution."""

    best: Any = None


class DualMismatchError(DeclarationError):
    """A hand-written dual is not the dual of its primal. `differences` says where."""


class NotDifferentiableError(InputError):
    """The solution has no derivative at this point. `rows` are the training rows that cause it."""

    rows: Any = ()
