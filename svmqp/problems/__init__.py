"""From arrays and a cvxpy declaration to a `Problem`; and the `Dual` that is solved."""
