"""General backends: cvxpy's solvers, and a user's own.

A problem reaches one by a single route:

    Problem ─writing─> Problem with no functions ─saddle─> Saddle ─export─> QP

The dual is the export of the transposed saddle. `quadratic` gives that QP to any backend. `conic`
adds the smooth losses and norms to it in cvxpy, and `cone_finish` makes the answer exact.
"""
