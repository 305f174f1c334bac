"""How far a descent goes. A depth is the factor by which it lowers the largest violation."""

FLOAT32_ERROR = 1e-7
"""The rounding error of one step, relative to the violation that it starts from."""
LEAST_CURVATURE = 10 * FLOAT32_ERROR
"""Relative to the diagonal, float32 cannot tell a smaller curvature from zero."""
DEPTH = 100 * FLOAT32_ERROR
"""The depth that float32 can be trusted with, over many steps."""
BLOCK_DEPTH = 0.1
"""The depth within one block. More is wasted, since the other variables have yet to move."""
ROUGH = 1e-3
"""The violation, relative to the level, that tells which variables will stay on their bounds."""
