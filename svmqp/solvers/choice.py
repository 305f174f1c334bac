"""Which solver takes a problem."""

from formulations import InputError
from svmqp.reductions.chain import Reduction
from svmqp.solvers.backend import Backend
from svmqp.solvers.cvxpy_backend import Cvxpy
from svmqp.solvers.general import General
from svmqp.solvers.native.methods import Native
from svmqp.solvers.native.suitability import obstacle
from svmqp.solvers.solver import Solver


def choose_solver(
    reduction: Reduction, backend: str | Backend, side: str, convex: bool
) -> tuple[Solver, str]:
    """Also a note, if what runs is not quite what the caller might think."""
    declaration, why, note = reduction.declaration, obstacle(reduction.dual), ""
    if backend == "auto" and why:
        backend, note = Cvxpy("CLARABEL"), f"Solved by a general backend because {why}."
    if isinstance(backend, str):
        if why:
            raise InputError(f'native cannot solve this problem: {why}. Use backend="auto".')
        return Native(), "native solved the dual derived from this primal." * (side == "primal")
    if not convex:
        raise InputError(f'{backend.name} needs a convex problem; use backend="native".')
    if side == "auto":
        small = all(
            f.embedding.linear and f.embedding.points.shape[0] >= f.embedding.points.shape[1]
            for f in declaration.problem.functions
        )
        side = "primal" if small and declaration.side == "primal" else "dual"
    return General(backend, side), note
