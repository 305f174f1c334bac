"""From a `Problem` to the one dual form that is solved, and back.

Each reduction stands beside its inverse.
"""
