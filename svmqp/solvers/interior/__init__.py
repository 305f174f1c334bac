"""The interior-point method, which gets near the optimum in some tens of steps whatever C is.

`method` has the steps, `models` what stands in for K in them, and `working_sets` the variables and
equalities that they are run on.
"""
