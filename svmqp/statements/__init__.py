"""A formulation's dual, derived from its primal and written as a textbook would."""

from svmqp.statements.derived_dual import DerivedDual, derive_dual

__all__ = ["DerivedDual", "derive_dual"]
