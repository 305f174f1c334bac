"""The constants of batches, and names that have moved."""

from svmqp.problems.tolerances import SAME
from svmqp.solvers import costs
from svmqp.solvers.descent.accuracy import DEPTH as DEPTH
from svmqp.solvers.descent.shrinking import COORDINATE_PENALTY as COORDINATE_PENALTY
from svmqp.solvers.descent.working_set import WHOLE_UPDATES as WHOLE_UPDATES

ROUND_COST = costs.ROUND  # shim
STEP_ERROR = SAME  # shim

# Families
FIRST_ROWS = 48
"""In a member's first working set, and the fewest that a round may add."""
WHOLE_MEMBER, MOST_SUPPORT = 128, 700
"""A member with so few variables has no other. With more support than that, its time is not in
Python, and the methods of a single solve win."""
SEARCH_ACCURACY, FACE_ACCURACY = 1e-2, 1e-4
"""At the first, the support is mostly known; at the second, the face is worth a factorisation."""
NEAR_KINK = 0.05
"""A row this close to its kink is likely to cross it, and is worth a place in the working set."""
SUPPORT_PER_VIOLATOR = 4
"""From here on, the next round may be the last."""
MEMBER_ROUNDS, MEMBER_STEPS = 16, 50
"""Working sets grow fast, so more rounds go in circles. And the pair steps for each variable."""
EXACT, SINGULAR = 1e-12, 1e-11
"""A violation well under what any check asks for; and a pivot that leaves the multipliers open."""
FACE_WORK = 3e8
"""The multiplications that one member's exact steps may take, a tenth of a second."""
