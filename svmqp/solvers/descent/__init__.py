"""Descent in float32, which gets near the optimum cheaply: pair and coordinate steps on blocks.

Its constants were tuned for speed. None of them bears on what is certified.
"""
