"""The tolerances within which reading and reducing take two numbers for equal. All are relative."""

CANCELLED = 1e-15
"""A sum this far below the size of its parts is zero."""
SAME = 1e-13
"""For two results of a few operations on the same numbers, such as the mean of n copies of b."""
NEGLIGIBLE = 1e-12
"""For zero beside numbers near 1, after a small linear system has been solved."""
JOINED = 1e-10
"""For the end of one piece of a loss and the start of the next, each from its own linear system."""
SINGULAR = 1e-14
"""For the determinant of a small system whose entries are near 1."""
PROPORTIONAL = 1e-9
"""For two vectors of a declaration that are meant as multiples, whatever sums they came through."""
INDEFINITE = 1e-7
"""A quadratic form's eigenvalue that is this far below zero is not due to rounding to float32."""
TINY = 1e-300
"""Keeps a divisor above zero."""
