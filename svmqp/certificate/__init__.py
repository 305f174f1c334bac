"""The KKT check. It sees the data, the declaration and a point, and nothing of any solver.

`checker` computes g afresh, and `conditions` evaluates each KKT condition in the `units` that
follow from the `level` of g. `convexity` says whether those conditions prove optimality.

A fault in what the checker shares with the solvers would pass all that. So `independent` tests the
kernel products, and `interval` the range of b. `reading_check` and `atom_values` hold the reading
to cvxpy's `evaluation` of the declaration, and `transposition_check` a primal to its declared dual.
"""
