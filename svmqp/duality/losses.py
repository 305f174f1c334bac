from svmqp.reading.program import Program


def conjugate_losses(program: Program) -> list:  # type: ignore[type-arg]
    return []
