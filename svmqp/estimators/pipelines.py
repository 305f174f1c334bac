"""A Pipeline transforms X, but not the points that a formulation holds as a parameter.

The fit would mix two scales and give a wrong model with a valid certificate, so it is refused.

scikit-learn does not tell a step that it is one, and its public means would not make that safe:

- `transform_input` transforms an argument of `fit`, but only if the user turns metadata routing on
  and names the argument. By default the points would still arrive as they were.
- The numbers cannot show it. Points may rightly lie far from the rows, as a Universum does.

That leaves the call stack. It shows no Pipeline to a wrapper's fits in other threads or processes.
"""

import inspect
from typing import Any

from sklearn.pipeline import Pipeline

from formulations import InputError
from svmqp.problems.arguments.point_parameters import given_points


def refuse_points_behind(pipeline: Pipeline, formulation: Any) -> None:
    """Refuse a formulation that holds points, if the Pipeline transforms X for it."""
    steps = [step for _, step in pipeline.steps[:-1] if step not in (None, "passthrough")]
    names = list(given_points(formulation))
    if steps and names:
        raise InputError(
            f"{type(steps[0]).__name__} would transform X, but not the points of {names[0]}. "
            "Transform both beforehand with one fitted transformer, and use neither a Pipeline nor "
            "scale=True."
        )


def refuse_points_in_pipeline(formulation: Any) -> None:
    """Refuse a formulation that holds points, if a Pipeline among the callers transforms X."""
    if not given_points(formulation):
        return
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Pipeline):
            refuse_points_behind(caller, formulation)
        frame = frame.f_back
