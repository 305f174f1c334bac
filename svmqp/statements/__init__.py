"""A formulation's dual, derived from its primal and written as a textbook would.

The numbers become formulas in these steps:

1. `lagrangian` sorts a problem's multipliers and variables into groups that will share a letter.
2. `derivation` simplifies the dual, and `explicit_dual` makes a cvxpy problem of it.
3. `indices` finds what each group runs over, and `recognition` what its coefficients are.
4. `sums` writes each linear map as a sum over those indices.
5. `writer`, `dual` and `primal` put the sums into lines, which `notation` sets as text or LaTeX.
"""

from svmqp.statements.derived_dual import DerivedDual, derive_dual

__all__ = ["DerivedDual", "derive_dual"]
