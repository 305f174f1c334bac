"""cvxpy's own evaluation of a declaration's expressions, at a point z of its reading."""

from collections.abc import Sequence
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.perspective import PerspectiveAtom

from formulations.contract import Array
from svmqp.certificate.independent import READING, faults_beyond
from svmqp.certificate.report import Condition
from svmqp.certificate.tolerances import SAME_EVALUATION
from svmqp.kernels.gram import EPS, dense
from svmqp.problems.declarations.reading import Reading
from svmqp.problems.tolerances import INDEFINITE


class CvxpyValues:
    """Evaluates expressions at z by each atom's `numeric`, as cvxpy's `value` does.

    No variable of the caller's is changed. `given` has expressions whose entries are to be taken
    as they are. So is each of the reading's `canonical_atoms`, which `atom_values` tests instead.
    """

    def __init__(self, reading: Reading, z: Array, given: Sequence[tuple[Any, Array]] = ()) -> None:
        self._reading = reading
        self._columns = reading.columns
        self._z = z
        self._has_curves = bool(reading.problem.curves)
        as_read = []
        for atom in reading.canonical_atoms:
            for expression, affine in ((atom.expression, atom.as_read), *atom.proxies):
                as_read.append((expression, affine(z)))
        # Each expression is kept beside its value, so that its id is not used again.
        self._known = {
            id(expression): (expression, entries.reshape(expression.shape, order="F"))
            for expression, entries in (*as_read, *given)
        }
        self._given = set(self._known)

    def __call__(self, expression: Any) -> Array:
        """The expression's entries, column by column."""
        return np.ravel(dense(self._value(expression)), order="F")

    def shaped(self, expression: Any) -> Array:
        """The expression's entries, in its shape."""
        return self(expression).reshape(expression.shape, order="F")

    def applied(self, atom: Any, arguments: list[Array]) -> Array:
        """The entries of an atom at other arguments; NaN where those are outside its domain."""
        if isinstance(atom, PerspectiveAtom):  # Its own `numeric` would set the caller's variables.
            scale, *others = arguments
            pairs = zip(atom.args[1:], others, strict=True)
            given = [(variable, np.ravel(value / scale, order="F")) for variable, value in pairs]
            inner = CvxpyValues(self._reading, self._z, given)
            return np.asarray(np.ravel(scale) * inner(atom.f))
        try:
            return np.ravel(_numeric(atom, arguments), order="F")
        except np.linalg.LinAlgError:
            return np.full(atom.size, np.nan)

    def faults(self, subject: str, expression: Any, as_read: Any) -> list[Condition]:
        """A fault, if the expression differs from `as_read` by more than rounding."""
        value = self(expression)
        precision = SAME_EVALUATION + EPS * len(self._z)
        if (np.abs(value - as_read) <= precision * np.abs(as_read)).all():
            return []
        if isinstance(expression, cp.atoms.QuadForm):
            precision += INDEFINITE  # Such negative eigenvalues are read as zero.
        error = np.where(np.isinf(value) & (as_read == 0), 0.0, value - as_read)  # As in x <= inf.
        size = np.ravel(dense(self.size(expression)), order="F")
        if self._has_curves:  # A probe may overflow, or be outside a domain.
            finite = np.isfinite(error) & np.isfinite(size)
            error = error[finite]
            size = size[finite]
        return faults_beyond(READING, subject, error, precision * size, size)

    def _value(self, expression: Any) -> Any:
        """The value as `numeric` gives it, which may be sparse."""
        key = id(expression)
        if key in self._known:
            return self._known[key][1]
        if isinstance(expression, cp.Variable):
            block = self._columns.get(expression.id)
            value = block.of(self._z) if block else np.zeros(expression.shape)
        elif expression.args:
            arguments = [self._value(argument) for argument in expression.args]
            # Outside its domain, which a constraint of its own excludes, a power is read as even.
            if isinstance(expression, Power) and expression.p.value > 1:
                arguments = [abs(arguments[0])]
            value = _numeric(expression, arguments)
        else:
            value = expression.value
        self._known[key] = expression, value
        return value

    def size(self, expression: Any) -> Any:
        """The size of the parts that the value is made of, which its rounding error follows."""
        if id(expression) in self._given or not expression.args or expression.is_constant():
            return abs(self._value(expression))
        sizes = [self.size(argument) for argument in expression.args]
        if isinstance(expression, cp.minimum | cp.min):
            sizes = [-dense(size) for size in sizes]
        divides = isinstance(expression, cp.quad_over_lin)
        if divides or (isinstance(expression, Power) and expression.p.value < 1):
            divisor = abs(self._value(expression.args[-1]))  # What cancels in it is magnified.
            return abs(expression.numeric([*sizes[:-1], divisor])) * sizes[-1] / divisor
        return abs(_numeric(expression, sizes))


def _numeric(atom: Any, arguments: list[Any]) -> Any:
    """The atom's value, in the shape that it declares. cvxpy's `upper_tri` gives another."""
    value = atom.numeric(arguments)
    if np.shape(value) != atom.shape and np.size(value) == atom.size:
        return np.reshape(value, atom.shape, order="F")
    return value
