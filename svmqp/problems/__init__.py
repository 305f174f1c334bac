"""From the caller's arrays and a cvxpy declaration to a `Problem`."""
