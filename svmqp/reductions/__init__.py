"""From a `Problem` to the `Dual` that is solved, and back, in exact steps.

Each step has `apply` beside `invert`. Only `chain` is for use outside this package.
"""
