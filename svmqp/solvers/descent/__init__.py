"""Descent in float32, which gets near the optimum cheaply: pair and coordinate steps on blocks."""
