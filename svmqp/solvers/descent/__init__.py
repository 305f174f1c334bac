"""Descent in float32, which gets near the optimum cheaply: pair and coordinate steps on blocks.

`strongly_convex` alone goes on to the optimum, in float64.

The constants here were tuned for speed. None of them bears on what is certified.
"""
