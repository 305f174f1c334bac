"""Steps that coordinate descent would be slow to take."""

import numpy as np

from svmqp.solvers.descent.shrinking import Active


def trade_between_copies(active: Active) -> None:
    """Exact steps on pairs of variables with equal rows, such as empty ones with either label.

    Their changes cancel in w, so single steps would need about C passes to go the same way.
    """
    if (twins := active.twins) is None:
        return
    dual, x, g, group = active.dual, active.x, active.g, twins[active.variables]
    order = np.flatnonzero(group >= 0)
    order = order[np.lexsort((g[order], group[order]))]
    # Within a group, the lowest gradient is paired with the highest, and so on inwards.
    first, end = (np.searchsorted(group[order], group[order], side) for side in ("left", "right"))
    place = np.arange(len(order))
    mirror = first + end - 1 - place
    up, down = order[place < mirror], order[mirror[place < mirror]]
    above, below = dual.upper[up] - x[up], x[down] - dual.lower[down]
    with np.errstate(divide="ignore", invalid="ignore"):
        wanted = (g[down] - g[up]) / (dual.curvature[up] + dual.curvature[down])
    step = np.minimum(wanted, np.minimum(above, below))
    step[~np.isfinite(step)] = 0
    x[up] = np.where(step == above, dual.upper[up], x[up] + step)
    x[down] = np.where(step == below, dual.lower[down], x[down] - step)
    g[up] += dual.curvature[up] * step
    g[down] -= dual.curvature[down] * step
