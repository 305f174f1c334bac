"""From the caller's arrays and a cvxpy declaration to the two forms that are solved.

arguments/      the caller's arguments, validated: `Inputs`
declarations/   a formulation, called on those and read into the general form: `Declaration`
general_form/   the primal that every declaration becomes, and that is certified: `Problem`
dual_form/      its reduced dual, on which the native methods work: `Dual`
"""
