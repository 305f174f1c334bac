"""The problem, read again with one of its arguments moved."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.derivatives.kernel_slopes import WITH_GAMMA, expansion, parts
from svmqp.derivatives.parameters import DATA, real_parameters, same_kernel
from svmqp.derivatives.stencil import Stencil
from svmqp.derivatives.tolerances import FAR, STEPS
from svmqp.estimators.parameters import nested_parameters, rebuilt
from svmqp.kernels.functions import RBF, Kernel, Laplacian
from svmqp.kernels.gram import dense
from svmqp.kernels.tuning import DENSE_SHARE
from svmqp.problems.affine import Affine
from svmqp.problems.declaration import declare
from svmqp.problems.inputs import Inputs
from svmqp.problems.problem import Problem
from svmqp.reductions.chain import Reduction, simplification


class Variation:
    """A gamma of "scale" stays at its number here. `scaled` names those, which follow the data."""

    def __init__(self, reduction: Reduction, given: Kernel) -> None:
        self.reduction, self.inputs = reduction, reduction.inputs
        before, after = (nested_parameters("kernel", own) for own in (given, self.inputs.kernel))
        words = {
            name: own
            for name, own in before.items()
            if name.endswith("__gamma") and isinstance(own, str)
        }
        numbers = {name.partition("__")[2]: after[name] for name in words}
        self.kernel = rebuilt(given, numbers) if numbers else given
        self.parameters = real_parameters(self.inputs.formulation, self.kernel)
        self.scaled = [
            name for name, (full, _) in self.parameters.items() if words.get(full) == "scale"
        ]
        self._reads_diag = any(own.reads_diag for own in reduction.declaration.placeholders)

    def named(self, name: str) -> str:
        """A parameter's usual name, from that or its full one."""
        usual = {full: key for key, (full, _) in self.parameters.items()}.get(str(name), str(name))
        if usual not in self.parameters:
            raise InputError(
                f"There is no real parameter {name!r}; {type(self.inputs.formulation).__name__} "
                f"with {self.inputs.kernel} has {', '.join(self.parameters) or 'none'}. A "
                "parameter is an argument of the constructor, kept under the same name."
            )
        return usual

    def value(self, name: str) -> Any:
        return self.parameters[name][1]

    def unit(self, name: str) -> Array:
        """A natural step in each entry of a parameter."""
        size = np.abs(self.value(name))
        return np.asarray(np.maximum(size, np.median(size)) + (size == 0) * (np.median(size) == 0))

    def far(self, name: str, step: Any) -> float:
        """The multiple of `step` that moves a parameter by about its size, or by 1 if that is more.

        A step in the data already goes by their spread, and needs no larger one.
        """
        if name in DATA:
            return STEPS[0]
        return far_step(self.value(name), step)

    def plain_gamma(self, name: str) -> str:
        """Its name in the kernel, if it is a gamma whose gradient is best had in closed form. That
        leaves out any effect on k(x, x), and makes sparse rows dense."""
        full, value = self.parameters.get(name, ("", 0))
        reads_diag = self._reads_diag or self.inputs.formulation.declares("decision")
        shared = len({own.rows for own in self.reduction.declaration.placeholders}) == 1
        X = self.inputs.data.X
        mostly_zero = X.size < DENSE_SHARE * X.shape[0] * X.shape[1]  # A sparse size is its nnz.
        for prefix, part, _ in parts(self.kernel):
            if shared and full == f"kernel__{prefix}gamma":
                known = type(part) in ((RBF, Laplacian) if reads_diag else WITH_GAMMA)
                costly = type(part) is Laplacian or mostly_zero
                return f"{prefix}gamma" if known and (np.ndim(value) or not costly) else ""
        return ""

    def only_in_kernel(self, name: str) -> bool:
        """Whether it reaches the problem through the one function's K alone."""
        declaration = self.reduction.declaration
        if self._reads_diag or len(declaration.problem.functions) > 1:
            return False
        if name in DATA:
            return name == "X" and name not in declaration.reads
        return self.parameters[name][0].startswith("kernel")

    def moved(self, name: str, step: Any) -> Inputs:
        inputs, kernel = self.inputs, self.kernel
        if name in DATA:
            old = getattr(inputs.data, DATA[name])
            new = sparse.csr_array(old + step) if sparse.issparse(old) else old + step
            inputs = replace(inputs, data=replace(inputs.data, **{DATA[name]: new}))
        else:
            full, value = self.parameters[name]
            (owner, _, rest), new = full.partition("__"), value + step
            part = kernel if owner == "kernel" else inputs.formulation
            if not isinstance(old := nested_parameters(owner, part)[full], np.ndarray):
                new = tuple(new.tolist()) if isinstance(old, tuple) else new.tolist()
            if owner == "kernel":
                kernel = rebuilt(kernel, {rest: new})
            else:
                inputs = replace(inputs, formulation=rebuilt(part, {rest: new}))
        inputs.formulation.check(inputs.data)
        return replace(inputs, kernel=kernel.fitted(inputs.data.X, inputs.data.weight))

    def stencil(
        self, name: str, step: Any, simplified: bool, straight: bool = False
    ) -> Stencil[Problem]:
        """The problem, as it is declared or as it is simplified."""
        declared = self.reduction.declaration.problem
        base = self.reduction.simplified if simplified else declared
        z = np.random.default_rng(0).uniform(1, 2, base.width)

        def make(t: float) -> Problem:
            if not t:
                return base
            inputs = self.moved(name, t * step)
            if name not in DATA and self.only_in_kernel(name):
                f = base.functions[0]
                embedding = replace(f.embedding, kernel=inputs.kernel, known=None)
                return replace(base, functions=(replace(f, embedding=embedding),))
            problem = declare(inputs).problem
            # A variable that nothing bore on is zero, and would jump once something does.
            now, before = (own.in_use[base.n_values :] for own in (problem, declared))
            if problem.n_values != base.n_values or not np.array_equal(now, before):
                raise InputError("its variables change")
            return simplification(problem).reduced if simplified else problem

        def numbers(problem: Problem) -> list[Array]:
            """All that a derivative reads of the problem, but for the kernels."""
            linear_parts = problem.terms._replace(offset=np.zeros(problem.terms.size))(z)
            found = [linear_parts, problem.terms.offset, problem.cost, problem.curvature]
            found += [np.where(np.isinf(end), 0, end) for end in (problem.lower, problem.upper)]
            found += [curve.slope(np.array([0.5, 2.0])) for curve in problem.curves]
            for f in problem.functions:
                found += [np.array(f.ridge), dense(f.embedding.points[base.n_rows :])]
            if simplified:  # Only the objective's rate needs it. It may be costs that cancelled.
                found.append(np.array([problem.constant, np.abs(declared.cost).sum()]))
            return found

        return Stencil(make, numbers, name, self.far(name, step), straight)


def far_step(value: Any, step: Any) -> float:
    """The t at which t·step first moves an entry of `value` by `FAR` times max(|entry|, 1)."""
    speed = np.abs(step) / np.maximum(np.abs(value), 1)
    return FAR / float(np.max(speed, initial=0) or 1.0)


def term_rates(stencil: Stencil[Problem]) -> Affine:
    """The rates of A and of the offset in the terms Az + offset."""
    width = stencil.make(0.0).width
    A = stencil(lambda problem: problem.terms.matrix(width)).tocoo()
    offset = stencil(lambda problem: problem.terms.offset)
    return Affine(A.row.astype(np.intp), A.col.astype(np.intp), A.data, offset)


def expansion_rate(
    stencil: Stencil[Problem],
    arguments: Callable[[float], tuple[Kernel, Matrix, Matrix]],
    coef: Array,
) -> Array:
    """The rate of k(A, B) @ coef, where `arguments(t)` gives k, A and B."""
    with_sizes = np.hstack([coef, np.abs(coef)])

    @cache
    def sums(t: float) -> list[Array]:
        return np.hsplit(expansion(*arguments(t), with_sizes), 2)

    size = np.abs(sums(0.0)).max(initial=0)

    def numbers(both: list[Array]) -> list[Array]:
        # The sums with |coef| show a kink that would cancel. `size` is what rounding goes by.
        return [np.append(own, size) for own in both]

    return np.asarray(Stencil(sums, numbers, stencil.name, stencil.far)(lambda both: both[0]))


def kernel_rate(stencil: Stencil[Problem], j: int, A: Matrix, coef: Array) -> Any:
    """The rate of k(A, points) @ coef through the kernel k of function j."""
    f = stencil.make(0.0).functions[j]
    if same_kernel(f, stencil.neighbour.functions[j]):
        return 0.0

    def arguments(t: float) -> tuple[Kernel, Matrix, Matrix]:
        return stencil.make(t).functions[j].embedding.kernel, A, f.embedding.points

    return expansion_rate(stencil, arguments, coef)


def point_rates(stencil: Stencil[Problem], j: int, first: int = 0) -> Array | None:
    """Of the points of function j, from the `first` on. None if they stay."""
    A = stencil.make(0.0).functions[j].embedding.points
    B = stencil.neighbour.functions[j].embedding.points
    if A is B or not (A[first:] != B[first:]).sum():
        return None
    return dense(stencil(lambda problem: problem.functions[j].embedding.points[first:]))
