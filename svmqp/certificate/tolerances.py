"""The checker's own tolerances. docs/certificate.md explains the floor."""

from svmqp.kernels.gram import EPS

MARGIN = 2.0
"""The floor, as a multiple of one rounding error in every term of a sum."""
NEGLIGIBLE_ROUNDING = 1 / 16
"""A cheap bound on rounding will do if it is under this share of the tolerance."""
CANCELLING_SUM = 128 * EPS
"""The error of Σcoefᵢxᵢ, relative to the sizes of its terms."""
AT_KINK = 1e-8
"""In the gap, a loss this close to its kink counts as zero, or a large C would fail an optimum."""
VANISHED = 1e-9
"""A level this far below the constants of the problem is only rounding error."""
LEAST_LEVEL = 1e-150
"""Its square is still a normal number."""
SAME_EVALUATION = 1e-12
"""Two ways to evaluate one sum agree to this share of the sizes of its terms."""
PROBE_STEPS = 1.0, 0.0, -100.0
"""The reading is tested near the point, at it, and far off on the other side, past more kinks."""
CONE = 1e-6
"""How nearly the tight terms must add up to a bound on b; ten times an LP solver's tolerance."""
END_RESIDUAL = 4
"""An end of the range of b may have this multiple of the residual at its middle."""
FAR_KINK = 100.0
"""An unreached kink at this multiple of g and of the other kinks says nothing of the size of g."""
FOREIGN_EVALUATION = 1e-5
"""Two evaluations of a user's kernel, which may compute in float32, agree to this share."""
SAMPLED_ROWS = 2, 8
"""The fewest and the most rows at which products are compared with the kernel's formula."""
SAMPLE_WORK = 2e5
"""The entries of support vectors that this comparison may visit, to test more than the fewest."""
