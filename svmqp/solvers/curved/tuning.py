"""The constants of the methods for smooth losses and cones."""

# Newton's method
STEPS, SEARCH_STEPS = 300, 60
FLAT_ENOUGH, LONGEST_STEP = 0.1, 16.0
"""The line search ends on this share of the first slope, or at this multiple of Newton's step."""
APPROXIMATE = 1e-6
"""The accuracy before the finish, which is what `polish=False` returns."""
NEAR, PATIENCE = 1e-5, 4
"""Once steps move g by less than this share, so many that gain nothing end the method."""
FORCING = 0.1
"""A Newton system is solved to this relative error at most, and later to that of the last step."""
LEAST_CURVATURE = 1e-6
"""Of a loss in a QP beside kinks, relative to the others': its inverse has to stay in range."""
RIDGE_CHANGE, IDLE_RIDGE = 30.0, 1e-15
"""The most by which a step changes the ridge that holds w in its ball; and the share of the
objective under which that ridge is zero."""
RAY, USUAL_STEPS = 1e-10, 6
"""A direction is a ray if no term opposes it by more than this share of what others gain. One is
looked for after so many steps."""
FADED = 1e-7
"""A multiplier under this share of the largest may belong to a row that is on its way out."""
DRIFT = 10.0
"""How many times the aim the errors of products in float32 may reach."""

# Cones
LAST_RESORT = 5000
"""Iterations of SCS. It is rough, but gives the finish a start where Clarabel gives none."""
LARGEST_FALLBACK = 4_000_000
"""Entries of a factor of K up to which Clarabel gets a problem that Newton's method failed on."""
COPIES = 8
"""Of a factor of K, with their indices, that cvxpy and a solver hold between them."""
QUICK = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-6) | dict.fromkeys(
    ("iterative_refinement_reltol", "iterative_refinement_abstol"), 1e-9
)
"""For Clarabel. The finish needs no more digits, and it may lose a good point in seeking them."""
CONE_STEPS, PROXIMAL = 100, 1e-10
"""The second keeps a step near the backend's point where the optimum is not unique."""
SETTLED = 1e-13
"""A multiplier may change by this share of the largest, to be exact."""
SAFE_STEP = 1e-5
"""A longer step, in the units of the certificate, stops where the active set changes."""
SHORT_ROW, DENSE_SYSTEM = 8, 0.03
"""A multiplier with so few entries is eliminated; a system this full is factorised as dense."""
REUSE = 0.05
"""A factorisation serves again while each step leaves less than this share of the residual."""
