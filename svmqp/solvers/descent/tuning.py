"""The tolerances and tuning constants of descent. None bears on what is certified.

Accuracies are relative to the level, which is the size of g. Costs are modelled nanoseconds, so
that the same input always takes the same path.
"""

# Descent in float32
DEPTH = 1e-5
"""The reduction in violation that float32 can be trusted with."""
FLOAT32_ERROR = 1e-7
"""Of one step, relative to the violation that it starts from."""
UNSEEN_ERROR = 4e-10
"""A costly step is applied in float32 if a cautious estimate of the error in g is under this."""
ROUGH = 1e-3
"""The accuracy that tells which variables will stay on their bounds."""
FIRM = 30
"""A gradient this many times the violation left is taken to hold its variable for good."""
WORTH_DROPPING, WORTH_SHRINKING = 0.2, 0.1
"""The share of held variables from which the finish, or a descent, goes on without them."""
PATIENCE, PATIENCE_PASSES = 3e6, 50
"""A descent has stalled if this cost, and so many passes over K, do not halve its violation."""
ASTRAY = 1e3
"""A descent that ends with the gradient this many times steeper has been misled by rounding."""

# Working sets
SMALL = 512
"""Up to this many variables, one block holds them all."""
WHOLE_MATRIX_COST, LARGEST_WHOLE = 1.5e6, 4096
"""Or if their matrix costs at most this; or, up to that many, once rounds have cost as much."""
WHOLE_OVERHEAD = 3
"""A matrix that outgrows the cache costs this many times its entries to scale and to step on."""
BLOCK_SIZES, BLOCK_SHARE = (128, 768), 1 / 6
"""Larger blocks need fewer rounds, until their own matrix costs as much as the update."""
BLOCK_DEPTH, BLOCK_STEPS = 0.1, 8
"""A block is left once its violation has fallen this far, or after so many steps a variable."""
BLOCK_UPDATES, WHOLE_UPDATES = 2, 40
"""Of the equalities' multipliers, within a block and within the whole matrix."""
FIRST_DEPTH = 0.03
"""The reduction in violation before those multipliers are first updated."""
LEAST_CURVATURE = 1e-6
"""Of a pair step, relative to the diagonal; float32 cannot tell a smaller one from zero."""
KINDS = 4, 64
"""A block takes equal shares of up to so many kinds of variable, by their signs in E; and a block
of coordinate descent, of that many."""
ROUND_COST, WRITE_COST = 1e5, 0.3
"""Of a round's Python, and of storing one entry of K."""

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

# Coordinate descent
CROWDED = 2.5
"""With so many variables to a point, it beats the working-set method."""
STAGES, COORDINATE_MARGIN = (0.1, 0.01, ROUGH), 0.25
"""It drops variables that this share of the worst violation holds. That is bold, so they are looked
at again at each of those accuracies."""
WORK_FOR_SETUP = 2.0
"""A round's passes may cost this many times what it costs to prepare them."""
BLOCK_TILES, MOST_TILES = 4e6, 2e7
"""The entries of K in a block; and the most, if that holds all variables."""
LAZINESS = 0.3
"""A step costs rows of K, so it is taken only at this share of the last pass's worst violation."""
OVERRELAXATION, STEPS_IN_SIMPLEX = 1.4, 16
"""Longer steps than the best single ones save a third of them. And the most in one visit."""
POOL = 8
"""The entries of the Hessian within simplices that are kept, for each variable."""
NONZERO_TILES = 6
"""A copy of a feature counts as so many entries of K."""
SETTLED, FORCING, FACE_STEPS, BACKTRACKING = 0.05, 0.02, 50, (1, 0.5, 0.25, 0.1, 0.03)
"""Once a round frees or fixes under this share of the free variables, conjugate gradients lower
their residual that far, in so many steps at most. Then these lengths of step are tried."""
COORDINATE_PENALTY = 1 / 32
"""Single steps cannot move along a stiff equality as pair steps can."""
MOST_DOMINANT, DOMINANCE = 8, 4.0
"""Columns taken out of K at most; each has this many times the squares of all others together."""

MOST_DENSE_FEATURES = 1000
"""Up to here, coordinate descent reads dense features and not rows of K."""
COSTLY_FACE = 6e6
"""If a Newton step would cost more, the first descent goes as far as it can."""
RANK = 1e-12
"""A relatively smaller singular value or residual counts as zero."""
STEP_ERROR = 1e-13
"""Of an entry of a Newton step, relative to the terms that it is the sum of."""
COLLAPSED_LEVEL = 1e-14
"""With no targets, w sets the level. Below this share of K·|x| it seems to be 0."""


def step_cost(size: int) -> float:
    """Of one pair step in a block of this size, which leaves the cache at 2,048."""
    return 100 + size * (0.5 if size <= 2048 else 0.7)


def round_cost(size: int, nonzeros: int) -> float:
    """Of preparing a round of coordinate descent, besides K."""
    return 4 * ROUND_COST + 80 * size + 6 * nonzeros


def pass_cost(size: int, nonzeros: int) -> float:
    return ROUND_COST / 4 + 40 * size + 3 * nonzeros


def row_cost(length: float) -> float:
    """Of a coordinate step that adds rows of K of this length."""
    return 50 + 0.4 * length


def iteration_cost(nonzeros: int, width: int) -> float:
    return ROUND_COST / 2 + 2 * nonzeros + 8 * width
