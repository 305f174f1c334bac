"""Which native method suits a dual. docs/architecture.md has the table."""

from scipy import sparse

from svmqp.problems.dual import FEW_EQUALITIES, Dual
from svmqp.solvers import tuning


def obstacle(dual: Dual) -> str | None:
    """Why descent does not suit this dual, if it does not."""
    if dual.M.in_kernel.any() and (count := len(dual.coupling)) > tuning.MOST_COUPLING:
        return f"{count:,} equalities of its dual share variables, which suits a factorisation"
    return None


def affords_interior_point(dual: Dual) -> bool:
    """Whether the normal equations are small enough to factorise again and again."""
    if (features := dual.gram.features) is None:
        return False
    compressed = sparse.issparse(features) or sparse.issparse(dual.E)
    most = tuning.MOST_SPARSE_FEATURES if compressed else tuning.MOST_DENSE_FEATURES
    return bool(features.shape[1] + len(dual.coupling) <= most)


def suits_interior_point(dual: Dual) -> bool:
    """Whether they are also far fewer than the variables, or descent has no ridge to lean on."""
    if (features := dual.gram.features) is None or not affords_interior_point(dual):
        return False
    if dual.simplices:  # Descent soon drops most variables of a large problem.
        row = features.size / len(dual.m) * dual.M.transposed().nnz / dual.size
        if dual.size * row * (row + tuning.SPARSE_OVERHEAD) > tuning.CHEAP_NORMAL_EQUATIONS:
            return False
    few = features.shape[1] <= tuning.FEW_FEATURES and len(dual.coupling) <= FEW_EQUALITIES
    width = features.shape[1] + len(dual.coupling)
    return bool(few or 2 * width <= dual.size or not dual.M.in_kernel.any())


def suits_coordinates(dual: Dual) -> bool:
    """Whether coordinate descent beats the working-set method."""
    if dual.simplices or sparse.issparse(dual.E):
        return True
    return dual.size > tuning.SMALL and (
        sparse.issparse(dual.gram.features) or dual.size > tuning.CROWDED * len(dual.m)
    )
