"""General backends: cvxpy's solvers, and a user's own.

Every problem is first written with no functions, measured in `units`, and exported as a QP:

    Problem ─writing─> Problem with no functions ─saddle─> Saddle ─Export─> QP

The dual is the export of the transposed saddle. Three solvers take that route:

    quadratic   a QP, on any backend. The native finish makes the answer exact.
    conic       any other convex problem, on a cvxpy solver. `cone_program` adds the cones to the
                QP, `refinement` makes the answer exact, and `rays` proves that there is none.
    coupled     a QP whose equalities are too many for the native finish, by `conic`.

`projections`, `newton_system` and `balancing` serve `refinement`. `cvxpy_backend` and `signals` run
the solvers themselves.
"""
