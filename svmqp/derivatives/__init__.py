"""How an optimum moves with its problem: derivatives at one point, and whole paths.

An optimum u solves the KKT conditions F(u, θ) = 0. While its active set stays the same,

    ∂F/∂u · u′ = −∂F/∂θ.

    at_optimum      `sensitivity`, the public call
    linearisation   solves with ∂F/∂u, on the active set that `ties` finds
    second_order    the terms that smooth losses and norms add to it
    middle          those that keep a b with a range in its middle
    variation       ∂F/∂θ: exactly from the `symbols`, or else by `stencil`'s differences
    forward         u′ for one θ
    adjoint         one solve that serves every θ, from which `gradient` takes each argument's part
    decision_rule   the chain rule through a formulation's `evaluate` and `decision`
    kernel_slopes   gradients of sums of kernel values
    probing         a whole gradient from a few directional derivatives

    episodes        a batch of small problems, for `svmqp.torch`, in groups that have equal labels
    shared_terms    the solve and the adjoint for one group, with `null_space` for the latter

    paths           `exact_path`, the public call, for a θ in which u is piecewise linear
    homotopy        the method that follows such a path, with `basis` for its linear algebra

Throughout, the *rate* of a quantity is its derivative in the one thing that moves, written with ′.
"""

from svmqp.derivatives.at_optimum import Sensitivity, sensitivity
from svmqp.derivatives.paths import ExactPath, exact_path

__all__ = ["ExactPath", "Sensitivity", "exact_path", "sensitivity"]
