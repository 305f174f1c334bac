"""The rates of a problem's coefficients in an argument θ of the solve.

θ is a real parameter of the formulation or the kernel, or one of X, y and sample_weight. A step v
gives a curve of problems P(t), on which a `Stencil` takes

    d/dt q(P(t)) at t = 0

for any quantity q, such as the costs. If a symbol follows θ through the declaration, P(t) is the
exact tangent P + t·v·P′. Otherwise the declaration is read again at θ + t·v, and the stencil is a
difference quotient with an error estimate. No solve is ever differenced.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from formulations import InputError
from formulations.contract import Array, Matrix
from svmqp.derivatives.kernel_slopes import WITH_GAMMA, expansion, leaves
from svmqp.derivatives.second_order import linear_part, loss_values
from svmqp.derivatives.stencil import REFUSED, LineStencil, Stencil
from svmqp.derivatives.symbols import HUGE_STEP, Rates, exact_rates
from svmqp.derivatives.tolerances import FAR, STEPS
from svmqp.estimators.parameters import nested_parameters, rebuilt
from svmqp.kernels.functions import RBF, Kernel, Laplacian, calls_function
from svmqp.kernels.gram import dense
from svmqp.kernels.tuning import DENSE_SHARE
from svmqp.problems.arguments.inputs import Inputs
from svmqp.problems.declarations.declaration import declare
from svmqp.problems.general_form.affine import Affine
from svmqp.problems.general_form.problem import Problem, UnknownFunction
from svmqp.reductions.chain import Reduction, simplification

DATA = {"X": "X", "y": "y", "sample_weight": "weight"}
"""The arguments that are parts of `Data`, with their names there."""


class RealParameter(NamedTuple):
    """A parameter of the formulation or the kernel that can have a derivative."""

    full_name: str
    """Such as kernel__left__gamma."""
    value: Any
    """A float or an array."""


def real_parameters(formulation: Any, kernel: Any) -> dict[str, RealParameter]:
    """The real parameters by their usual names.

    That is the full name without its first part, unless it could then be taken for another.
    """
    everything = {"formulation": formulation, "kernel": kernel}
    everything |= nested_parameters("formulation", formulation)
    everything |= nested_parameters("kernel", kernel)
    parameters: dict[str, RealParameter] = {}
    for full_name, value in everything.items():
        owner, _, name = full_name.rpartition("__")
        if not owner:
            continue
        if not _is_real(value, inspect.signature(type(everything[owner])).parameters[name]):
            continue
        short = full_name.partition("__")[2]
        ambiguous = short in parameters or short in DATA or short.startswith("kernel__")
        number = np.array(value, np.float64) if np.ndim(value) else float(value)
        parameters[full_name if ambiguous else short] = RealParameter(full_name, number)
    return parameters


def _is_real(value: Any, declared: inspect.Parameter) -> bool:
    """Whether a constructor's argument is a real number, or an array of them."""
    # C=1 is real, and degree=3 is not. Only the annotation tells them apart.
    if declared.annotation in (int, "int"):
        return False
    entries = value if isinstance(value, tuple | list) else [value]
    if not all(isinstance(entry, Real | np.ndarray) for entry in entries):
        return False
    rectangular = len({np.shape(entry) for entry in entries}) == 1
    return rectangular and np.asarray(value).dtype.kind in "iuf" and np.size(value) > 0


class Variation:
    """The arguments of one solve, and its problem with any one of them moved.

    A gamma that was given as a word stays at the number that it became. `scaled` names those that
    were "scale", whose dependence on the data the caller must add.
    """

    def __init__(self, reduction: Reduction, given: Kernel) -> None:
        """`given` is the kernel as the caller gave it, before it was fitted to the data."""
        self.reduction = reduction
        self.inputs = reduction.inputs
        words = {
            name: value
            for name, value in nested_parameters("kernel", given).items()
            if name.endswith("__gamma") and isinstance(value, str)
        }
        fitted = nested_parameters("kernel", self.inputs.kernel)
        numbers = {name.removeprefix("kernel__"): fitted[name] for name in words}
        self.kernel = rebuilt(given, numbers) if numbers else given
        self.parameters = real_parameters(self.inputs.formulation, self.kernel)
        self.scaled = [
            name
            for name, parameter in self.parameters.items()
            if words.get(parameter.full_name) == "scale"
        ]
        self._exact_rates: dict[str, Rates | None] = {}
        self._weights_checked = bool((self.inputs.data.weight != 1).any())
        """Whether the declaration is known to follow the weights. A solve with none cannot tell."""
        self._reads_diag = any(f.reads_diag for f in reduction.declaration.placeholders)

    def usual_name(self, name: str) -> str:
        """A parameter's usual name, from that or its full one."""
        by_full_name = {parameter.full_name: key for key, parameter in self.parameters.items()}
        usual = by_full_name.get(str(name), str(name))
        if usual not in self.parameters:
            raise InputError(
                f"There is no real parameter {name!r}; {type(self.inputs.formulation).__name__} "
                f"with {self.inputs.kernel} has {', '.join(self.parameters) or 'none'}. A "
                "parameter is an argument of the constructor, kept under the same name."
            )
        return usual

    def value(self, name: str) -> Any:
        """The value of a parameter, by its usual name."""
        return self.parameters[name].value

    def unit(self, name: str) -> Array:
        """A natural step in each entry of a parameter: its size, or the median size, or else 1."""
        size = np.abs(self.value(name))
        size = np.maximum(size, np.median(size))
        return np.where(size == 0, 1.0, size)

    def closed_form_gamma(self, name: str) -> str:
        """The kernel's name for this gamma, if `gradient_in_gamma` is the way to take; else "".

        That function leaves out any effect on k(x, x), and makes sparse rows dense.
        """
        placeholders = self.reduction.declaration.placeholders
        if name not in self.parameters or len({f.rows for f in placeholders}) != 1:
            return ""
        full_name, value = self.parameters[name]
        reads_diag = self._reads_diag or self.inputs.formulation.declares("decision")
        covered = (RBF, Laplacian) if reads_diag else WITH_GAMMA
        X = self.inputs.data.X
        mostly_zero = X.size < DENSE_SHARE * X.shape[0] * X.shape[1]  # A sparse size is its nnz.
        for leaf in leaves(self.kernel):
            if full_name == f"kernel__{leaf.prefix}gamma" and type(leaf.kernel) in covered:
                # For one number, a difference quotient is quicker than a pass for each feature.
                slow = type(leaf.kernel) is Laplacian or mostly_zero
                return "" if slow and not np.ndim(value) else f"{leaf.prefix}gamma"
        return ""

    def only_in_kernel(self, name: str) -> bool:
        """Whether an argument reaches the problem only through the K of its single function."""
        declaration = self.reduction.declaration
        if self._reads_diag or len(declaration.problem.functions) > 1:
            return False
        if name in DATA:
            return name == "X" and name not in declaration.reads
        return self.parameters[name].full_name.startswith("kernel")

    def moved(self, name: str, step: Any) -> Inputs:
        """The inputs with `step` added to one argument."""
        data = self.inputs.data
        formulation = self.inputs.formulation
        kernel = self.kernel
        if name in DATA:
            old = getattr(data, DATA[name])
            new = sparse.csr_array(old + step) if sparse.issparse(old) else old + step
            data = replace(data, **{DATA[name]: new})
        else:
            full_name, value = self.parameters[name]
            if full_name.startswith("kernel"):
                kernel = with_parameter(kernel, full_name, value + step)
            else:
                formulation = with_parameter(formulation, full_name, value + step)
        formulation.check(data)
        kernel = kernel.fitted(data.X, data.weight)
        return replace(self.inputs, data=data, formulation=formulation, kernel=kernel)

    def _declared(self, name: str, step: Any) -> Problem:
        """The declared problem with `step` added to one argument."""
        first_weights = name == "sample_weight" and not self._weights_checked
        problem = declare(self.moved(name, step), check_weights=first_weights).problem
        self._weights_checked |= first_weights
        return problem

    def far(self, name: str, step: Any) -> float:
        """A t at which t·step would show even a slight dependence on this argument."""
        # A step in the data already goes by their spread, and needs no larger one.
        return STEPS[0] if name in DATA else far_step(self.value(name), step)

    def exact_rates(self, name: str) -> Rates | None:
        """The declared problem's rates in a parameter, if a symbol gives them."""
        if name not in self._exact_rates:
            self._exact_rates[name] = None
            if self._is_inner_number(name):
                field = self.parameters[name].full_name.removeprefix("formulation__")
                self._exact_rates[name] = exact_rates(self.reduction.declaration, field)
        return self._exact_rates[name]

    def _is_inner_number(self, name: str) -> bool:
        """Whether this is one number of the formulation itself, and not at an edge of its range."""
        if name in DATA or np.ndim(self.value(name)):
            return False
        if self.parameters[name].full_name.rpartition("__")[0] != "formulation":
            return False
        try:
            for side in -1, 1:
                self.moved(name, side * STEPS[-1] * self.unit(name))
        except REFUSED:
            return False
        return True

    def stencil(
        self, name: str, step: Any, simplified: bool, straight: bool = False
    ) -> Stencil[Problem]:
        """The stencil of the declared or the `simplified` problem, along a step in one argument.

        `straight` says that the problem is known to be affine along the step.
        """
        declared = self.reduction.declaration.problem
        base = self.reduction.simplified if simplified else declared
        rates = self.exact_rates(name)
        far = self.far(name, step)
        speed = rates.largest() * abs(float(step)) if rates else 0.0

        def problem_at(t: float) -> Problem:
            """P(t)."""
            if not t:
                return base
            if name not in DATA and self.only_in_kernel(name):
                return _with_kernel(base, self.moved(name, t * step).kernel)
            if rates:
                problem = rates.tangent(declared, t * float(step))
            else:
                problem = self._declared(name, t * step)
            if not _same_variables(problem, declared):
                raise InputError("its variables change")
            return simplification(problem).reduced if simplified else problem

        if rates and not simplified:
            return LineStencil(problem_at, name, far, HUGE_STEP / (speed or 1.0))

        z = np.random.default_rng(0).uniform(1, 2, base.width)

        def numbers(problem: Problem) -> list[Array]:
            """The arrays that the stencil must differentiate well."""
            arrays = _coefficients(problem, z)
            if simplified:
                # Only the objective's rate needs the constant. It may be costs that cancelled, so
                # its rounding goes by their size.
                arrays.append(np.array([problem.constant, np.abs(declared.cost).sum()]))
            return arrays

        if speed:  # A tangent has no range to leave, so the step can go by the coefficients.
            far = max(far, FAR / speed)
        return Stencil(problem_at, numbers, name, far, straight)


def with_parameter(owner: Any, full_name: str, value: Any) -> Any:
    """A formulation or kernel with one parameter changed, which keeps the type that it had."""
    prefix, _, name = full_name.partition("__")
    old = nested_parameters(prefix, owner)[full_name]
    if isinstance(old, tuple):
        value = tuple(value.tolist())
    elif not isinstance(old, np.ndarray):
        value = value.tolist()
    return rebuilt(owner, {name: value})


def _with_kernel(problem: Problem, kernel: Kernel) -> Problem:
    """A problem of one function, with this kernel in the place of that function's."""
    (f,) = problem.functions
    embedding = replace(f.embedding, kernel=kernel, known=None)
    return replace(problem, functions=(replace(f, embedding=embedding),))


def _same_variables(problem: Problem, other: Problem) -> bool:
    """Whether both use the same variables. An unused one is zero, and jumps once it is used."""
    n = other.n_values
    return problem.n_values == n and np.array_equal(problem.in_use[n:], other.in_use[n:])


def _coefficients(problem: Problem, z: Array) -> list[Array]:
    """All that a derivative reads of a problem, but for the kernels. A is seen through Az."""
    arrays = [linear_part(problem.terms)(z), problem.terms.offset, problem.cost, problem.curvature]
    arrays += [np.where(np.isinf(bound), 0, bound) for bound in (problem.lower, problem.upper)]
    arrays += [loss.derivatives(np.array([0.5, 2.0]))[0] for loss, _, _ in problem.loss_curves]
    for f in problem.functions:
        arrays += [np.array(f.ridge), dense(f.embedding.points[problem.n_rows :])]
    return arrays


def far_step(value: Any, step: Any) -> float:
    """The t at which t·step first moves an entry of `value` by `FAR` times max(|entry|, 1)."""
    speed = np.abs(step) / np.maximum(np.abs(value), 1)
    return FAR / float(np.max(speed, initial=0) or 1.0)


# Rates of the parts of a problem


def term_rates(stencil: Stencil[Problem]) -> Affine:
    """z ↦ A′z + offset′, for the terms Az + offset."""
    width = stencil.make(0.0).width
    A = stencil(lambda problem: problem.terms.matrix(width)).tocoo()
    offset = stencil(lambda problem: problem.terms.offset)
    return Affine(A.row.astype(np.intp), A.col.astype(np.intp), A.data, offset)


def ridge_rates(stencil: Stencil[Problem]) -> Array:
    """The rate of each function's ridge."""
    return np.asarray(stencil(lambda problem: np.array([f.ridge for f in problem.functions])))


def loss_value_rates(stencil: Stencil[Problem], arguments: Array) -> Array:
    """A vector like z: for each smooth loss that is in a term, the rate of h at fixed arguments."""
    problem = stencil.make(0.0)
    if problem.only_losses:
        return np.zeros(problem.width)
    return np.asarray(stencil(lambda moved: loss_values(moved, arguments)) * (problem.degrees > 0))


def point_rates(stencil: Stencil[Problem], j: int, first: int = 0) -> Array | None:
    """The rates of function j's points, from the `first` on. None if they stay."""
    points = stencil.make(0.0).functions[j].embedding.points
    moved = stencil.neighbour.functions[j].embedding.points
    if points is moved or not (points[first:] != moved[first:]).sum():
        return None
    return dense(stencil(lambda problem: problem.functions[j].embedding.points[first:]))


def kernel_rate(stencil: Stencil[Problem], j: int, A: Matrix, coef: Array) -> Any:
    """The rate of k(A, points) @ coef as the kernel k of function j moves, and its points stay."""
    f = stencil.make(0.0).functions[j]
    if same_kernel(f, stencil.neighbour.functions[j]):
        return 0.0

    def arguments(t: float) -> tuple[Kernel, Matrix, Matrix]:
        """The kernel at t, and its two arguments, which stay."""
        return stencil.make(t).functions[j].embedding.kernel, A, f.embedding.points

    return expansion_rate(stencil, arguments, coef)


def expansion_rate(
    stencil: Stencil[Problem],
    arguments: Callable[[float], tuple[Kernel, Matrix, Matrix]],
    coef: Array,
) -> Array:
    """d/dt of k(A, B) @ coef at t = 0, where `arguments(t)` gives k, A and B, and coef is fixed.

    The difference quotient gets a step of its own. `stencil` gives only the argument's name, for
    errors, and the far step.
    """
    coef_and_magnitudes = np.hstack([coef, np.abs(coef)])

    @cache
    def sums(t: float) -> list[Array]:
        """K·coef and K·|coef| at t."""
        return np.hsplit(expansion(*arguments(t), coef_and_magnitudes), 2)

    size = np.abs(sums(0.0)).max(initial=0)

    def numbers(both: list[Array]) -> list[Array]:
        """The arrays that the stencil must differentiate well."""
        # The step must suit K @ |coef| too, since kinks of the kernel can cancel in K @ coef.
        # With `size` appended, rounding is judged against the largest sum, even if these cancel.
        return [np.append(values, size) for values in both]

    return np.asarray(Stencil(sums, numbers, stencil.name, stencil.far)(lambda both: both[0]))


def same_kernel(f: UnknownFunction, h: UnknownFunction) -> bool:
    """Whether two functions surely have the same kernel.

    A user's function that was made anew may close over anything, so equality does not prove it.
    """
    kernel = f.embedding.kernel
    other = h.embedding.kernel
    return kernel is other or (not calls_function(kernel) and kernel == other)
