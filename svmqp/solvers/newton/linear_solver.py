"""Chooses how each Newton system is solved: by the cheaper factorisation, or by iteration."""

import math

import numpy as np
from scipy import sparse

from formulations.contract import Array
from svmqp.runtime.clock import Clock
from svmqp.runtime.lazy import cached_property
from svmqp.runtime.settings import fits_memory
from svmqp.solvers import costs
from svmqp.solvers.newton.face_factors import Squares
from svmqp.solvers.newton.iterative import Aim, ConjugateGradients, Preconditioner
from svmqp.solvers.newton.projection import Face
from svmqp.solvers.newton.spaces import FeatureSpace, KernelSpace
from svmqp.solvers.newton.systems import (
    Direction,
    FreeVariables,
    NormalEquations,
    RightSide,
    System,
)

USUAL_PRODUCTS = 10
"""What conjugate gradients are expected to need, until they have run."""
MOST_PRODUCTS = 2000
"""In one solve. Newton's method then goes on from an inexact step."""


class LinearSolver:
    """Solves the Newton systems of one working set, each in the cheapest way.

    It keeps the last factorisation, and the preconditioner, from one step to the next.
    """

    def __init__(self, space: KernelSpace | FeatureSpace, clock: Clock) -> None:
        self.space = space
        self.clock = clock
        self._factorised: tuple[Array, Array, System] | None = None
        """The last system, after its face's derivative and its δ."""
        self._expected_products = float(USUAL_PRODUCTS)

    @property
    def has_factorisation(self) -> bool:
        return self._factorised is not None

    def solve(self, face: Face, delta: Array, right: RightSide, aim: Aim) -> Direction:
        """Solve the system of `systems` on this face, with δ = `delta`.

        Conjugate gradients, which stop at the `aim`, are tried first if they should be cheaper than
        a factorisation. They give way to one once they have cost as much.
        """
        if self._factorised:
            derivative, last_delta, system = self._factorised
            if np.array_equal(derivative, face.derivative) and np.array_equal(last_delta, delta):
                return system.solve(right)
            self._factorised = None

        by_variables = self._cost_by_variables(face)
        by_features = self._cost_by_features(face)
        budget = min(by_variables, by_features)
        if self._iterative_cost(face) < budget:
            iteration = ConjugateGradients(self.space, face, delta, right)
            if self._iterate(iteration, aim, budget):
                return iteration.direction()

        # The normal equations keep the digits that forming Q loses, so they win if both are cheap.
        if isinstance(self.space, FeatureSpace) and by_features < max(
            by_variables, costs.NOTICEABLE
        ):
            system = NormalEquations(self.space, face, delta, self.clock, exact=True)
        else:
            system = FreeVariables(self.space, face, delta, self.clock, True, self._squares)
        self._factorised = face.derivative, delta, system
        return system.solve(right)

    def _cost_by_variables(self, face: Face) -> float:
        """The cost of `FreeVariables` on this face; infinite if the memory limit forbids it."""
        order = face.dimension + self.space.E.shape[0]
        if not fits_memory(order, order):
            return math.inf
        entry_cost = self.space.dual.gram.entry_cost
        if self._squares and self._squares.is_factorised(face):
            squares = len(self._squares.variables)
            return costs.normal_equations(order - squares, squares, order) + squares**2
        return costs.factorisation(order, entry_cost)

    @cached_property
    def _squares(self) -> Squares | None:
        """The dual's squares, if they are enough for their factor to be worth keeping."""
        dual = self.space.dual
        if dual.simplices or dual.losses or costs.factorisation(dual.size) < costs.NOTICEABLE:
            return None
        squares = Squares(dual)
        return squares if costs.factorisation(len(squares.variables)) > costs.NOTICEABLE else None

    def _cost_by_features(self, face: Face) -> float:
        """The cost of `NormalEquations` on this face; infinite without features or memory."""
        space = self.space
        if not isinstance(space, FeatureSpace):
            return math.inf
        order = space.width + space.E.shape[0]
        if not fits_memory(2 * order, order):
            return math.inf
        row_length = (space.Z.size + space.E.size) / space.dual.size
        return costs.normal_equations(order, face.dimension, row_length)

    def _iterative_cost(self, face: Face) -> float:
        """The expected cost of conjugate gradients, from the products that the last solve took."""
        space = self.space
        products = self._expected_products
        # A kernel has about as many free kinks as its numerical rank, so a low rank is no help.
        if isinstance(space, KernelSpace) and 2 * space.dual.kinks(face.variables) > len(
            face.variables
        ):
            products *= 30
        elif isinstance(space, FeatureSpace):
            products *= 3
        equalities = space.E.shape[0]
        setup = costs.NOTICEABLE + costs.normal_equations(equalities, face.dimension, equalities)
        return setup + products * self._product_cost(face)

    def _product_cost(self, face: Face) -> float:
        """The cost of one step of conjugate gradients, which is mostly its product with Q."""
        space, dual = self.space, self.space.dual
        if isinstance(space, FeatureSpace):
            product = space.Z.size * (2 if sparse.issparse(space.Z) else 0.5)
        else:
            points = len(dual.M.sites)
            product = points * min(points, 2 * face.dimension) * dual.gram.entry_cost
            if space.worth_holding:
                product = min(product, dual.size**2 / 4)
        return costs.iteration(product, dual.size)

    @cached_property
    def _preconditioner(self) -> Preconditioner:
        return Preconditioner(self.space.dual, self.clock)

    def _iterate(self, iteration: ConjugateGradients, aim: Aim, budget: float) -> bool:
        """Run conjugate gradients, growing their preconditioner as they pay for it.

        Returns False if they have spent the `budget`, which is the cost of a factorisation, without
        meeting the aim.
        """
        preconditioner = self._preconditioner
        product_cost = self._product_cost(iteration.face)
        most = min(MOST_PRODUCTS, budget / product_cost)
        taken = 0
        while taken < most:
            until_growth = preconditioner.prepare(iteration.face, iteration.delta, product_cost)
            allowed = math.ceil(min(most - taken, until_growth))
            used = iteration.iterate(preconditioner, allowed, aim, self.clock)
            preconditioner.pay(used * product_cost)
            taken += used
            if used < allowed:
                self._expected_products = max(taken, self._expected_products / 2)
                return True
        self._expected_products = 4.0 * taken
        return most == MOST_PRODUCTS
