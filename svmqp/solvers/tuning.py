"""Every tolerance and tuning constant of the solvers. None bears on what is certified.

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
FEW_WRONG = 60
"""With at most so many variables on the wrong bound, a warm start goes straight to the finish."""

# Working sets
MOST_COUPLING = 256
"""With more equalities that share variables, a sparse factorisation beats descent."""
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

# Interior-point and Newton methods
FEW_FEATURES, MOST_DENSE_FEATURES, MOST_SPARSE_FEATURES = 64, 1000, 1500
"""Normal equations always pay up to the first; up to the others if rows are twice as many."""
CHEAP_NORMAL_EQUATIONS, SPARSE_OVERHEAD = 2e8, 100
"""With simplices they pay up to this cost; making their rows costs that much for each nonzero."""
INTERIOR_STEPS, NEWTON_STEPS = 200, 30
INTERIOR_GAP, INTERIOR_INFEASIBILITY = 1e-11, 1e-9
"""Where the interior-point method stops: the active set is then plain."""
INTERIOR_FAILURE = 1e-6
"""With a larger gap or infeasibility at the end, the problem probably has no optimum."""
INTERIOR_REFRESH = 1e-4
"""Below this gap, residuals are computed afresh at every step."""
TO_BOUNDARY = 0.995
"""The share of the longest step that is taken."""
LEAST_STEP, REGULARISATION = 1e-12, 1e-13
"""A shorter step is a stall; and the least diagonal of a Newton system, relative to its scale."""
NEWTON_ACCURACY, SUFFICIENT_SLOPE = 1e-12, 0.1
"""Newton's method ends on this change in g; its line search, on this share of the first slope."""
FIRST_ZONE, NARROWING, ZONES, ZONE_ACCURACY = 2.5, 3.0, 8, 3e-3
"""Smoothing starts with every row in the zone, so that each has curvature, and narrows it each time
that Newton's decrement falls to this share of the objective."""
LAST_ZONE, FEW_IN_ZONE = 0.3, 0.125
"""It ends at this share of the level and of the rows. A narrower zone misses rare features."""
SCREENED_SIZE, SCREENING_MARGIN, FEW_MISSED, QUICK_RUN = 5000, 0.5, 10, 2500
"""From so many variables, those with a rough gradient above the margin are left out. The finish
takes in a few that were left out wrongly sooner than another run would, unless that is quick."""

FIRST_EQUALITIES = 128
"""Of those that have a slack, so many are taken in at first, and then as many as are in."""

# Proximal Newton
FIRST_BOLDNESS, BOLDER, MOST_BOLDNESS = (10.0, 1e4), 3.0, 1e11
"""The size of a proximal step over that of a coordinate step: its range at first, its growth after
a round of FEW_NEWTON_STEPS, and the most that leaves a Newton system some digits."""
FEW_NEWTON_STEPS, IDLE_ROUNDS = 10, 20
"""It has stalled after that many rounds that do not halve the violation."""
INEXACTNESS, ENOUGH_DEPTH = 0.3, 0.01
"""A round's own error is this share of the violation left, or of that share of the old one."""
USUAL_ITERATIONS, LARGEST_SYSTEM = 50, 5000
"""Of conjugate gradients, until some have run; and the order of a factorisation."""
BLAS_ADVANTAGE, SHARED_ENTRIES = 5, 200_000
"""A matrix with one entry in so many filled is made dense; one with that many is worth threads."""

# The finish
FINISH_ACCURACY = 1e-10
"""Its first aim, unless a hundredth of the tolerance is less."""
FINISH_ROUNDS, STALLED_ROUNDS = 60, (3, 12)
"""The most rounds; and of those that gain nothing, close to the goal and far from it."""
SPARE_VARIABLES = (200, 1600)
"""Variables on their bounds that a face holds beside the free ones, at first and at most."""
CHEAP_FACE, COSTLY_FACE = 2e6, 6e6
"""A face that costs less than the first is always solved exactly. With one that costs more than the
second, the first descent goes as far as it can."""
CLOSE_ENOUGH = 16
"""Descent that sticks within this factor of the aim is left to the certificate's judgement."""
RESCUES, LARGEST_RESCUE = 4, 3000
"""Runs of the interior-point method on the Hessian of so many variables at most."""
NARROW = 2000
"""Up to this many features, the linear kernel is handled through them and not through K."""
PIVOTINGS = 8
"""Choices of basic variables that are tried before all equalities are taken as they are."""
RANK = 1e-12
"""A relatively smaller singular value or residual counts as zero."""
STEP_ERROR = 1e-13
"""Of an entry of a Newton step, relative to the terms that it is the sum of."""
DENORMAL = 1e-290
"""Steps from a smaller number have no digits."""
VANISHED_LEVEL, COLLAPSED_LEVEL = 1e-26, 1e-14
"""With no targets, w sets the level. Below the first share of K·|x| it is 0 beyond doubt, and below
the second it is worth asking the formulation why."""
RAY_SHARE = 1e-9
"""Smaller entries of a point that runs off to infinity are no part of its ray."""
SETTLING = 1e-11
"""A variable is put on a bound, or on zero, from this share of the largest away."""
LEAST_STIFFNESS = 1e-8
"""Of the equalities in a face's matrix, relative to target over box, where K is all but zero."""
FLAT_RIDGE, CURVED_RIDGE = 1e-27, 1e-8
"""The ridge of a linear kernel's face, with no curvature and with some: an SVD spans no more."""

# Conjugate gradients
HELD_KERNEL = 1500
"""Up to so many variables, products with a stored matrix are quicker than the kernel's own."""
FIRST_RANK, FIRST_PRODUCTS = 32, 4
"""The preconditioner's rank doubles once the products since have cost as much as that would. For a
kernel, so many are sure to come."""
SINGLE = 2e-7
"""The error of a kernel's entry in float32."""
CG_ACCURACY, CG_STEPS, CG_ROUNDS, PRECONDITIONER_RANK = 1e-6, 2000, 8, 2000
"""Of one linear solve; the most steps in it; the most solves that refine it; and the most rank."""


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


def face_cost(free: int, entry_cost: float) -> float:
    """Of forming and factorising the matrix of the free variables."""
    return free**3 / 200 + free**2 * (4 * entry_cost + 10) + 3 * ROUND_COST


def changes_cost(wrong: int, free: int, equalities: int) -> float:
    """Of the active-set steps that are to be expected. Each equality adds some, and a solve."""
    return (wrong + equalities // 8) * update_cost(free) * (1 + equalities // 8)


def steps_of_a_rescue(free: int, equalities: int, size: int) -> int:
    """The active-set steps that cost as much."""
    return int((100 + size**3 / 8 / update_cost(free)) / (1 + equalities // 8)) + 2


def update_cost(free: int) -> float:
    """Of one more active-set step."""
    return 2 * ROUND_COST + 4 * free**2


def factor_cost(order: int, rows: int, row: float) -> float:
    """Of forming and factorising the normal equations of rows with so many nonzeros."""
    return face_cost(order, 0) + rows * min(row, order / BLAS_ADVANTAGE) ** 2 / 2


def newton_cost(size: int, free: int, width: int, row: float) -> float:
    """Of a round of proximal Newton, on rows with so many nonzeros."""
    passes = round_cost(size, int(size * row))
    return 30 * passes + min(10 * factor_cost(min(free, width), free, row), 300 * passes)


def iteration_cost(nonzeros: int, width: int) -> float:
    return ROUND_COST / 2 + 2 * nonzeros + 8 * width


def low_rank_cost(size: int, rank: int, wide: bool) -> float:
    """Nanoseconds for a low-rank factor and its uses. Wide features gain less from one."""
    return size * rank * (rank / 10 + 20) * (8 if wide else 1)
