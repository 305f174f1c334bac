"""Reads a formulation's cvxpy declaration into a `Problem`. Start at `declaration.declare`.

1. The formulation is called with `placeholders` for the kernel's part.
2. The cvxpy problem that it returns is read, in three layers: `affine_expressions`, then
   `cvxpy_problem` for variables, constraints and the objective, then `convex_atoms`, which leaves
   the rarer atoms to `canonical`. The result is a `reading`.
3. `row_matching` finds the training rows in a primal's terms on w. `transpose` and `conic_dual`
   turn a dual into its primal.
4. The `check_` modules catch declarations that can be solved, but not as their authors meant.

`symbolic_call` instead calls it with `traced` parameters, for printed duals and derivatives.
"""
