"""The primal that every declaration becomes. Start at `problem.Problem`."""
