"""When reading and reducing take two numbers for equal. All are relative."""

CANCELLED = 1e-15
"""A sum this far below the size of its parts is zero."""
SAME = 1e-13
"""Two results of a few operations on the same numbers, or the parts of the b in Σ(zᵢ − z̄)·b."""
NEGLIGIBLE = 1e-12
"""Beside numbers near 1, after a small linear system has been solved."""
JOINED = 1e-10
"""The end of one piece of a loss and the start of the next, each from its own linear system."""
SINGULAR = 1e-14
"""The determinant of a small system whose entries are near 1."""
PROPORTIONAL = 1e-9
"""Two vectors of a declaration that are meant as multiples, whatever sums they came through."""
INDEFINITE = 1e-7
"""A negative eigenvalue of a quadratic form that rounding to float32 cannot explain."""
TINY = 1e-300
"""Keeps a divisor above zero."""
