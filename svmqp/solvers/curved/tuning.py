"""The constants of the method for smooth losses."""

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
LARGEST_FALLBACK = 4_000_000
"""Entries of a factor of K up to which Clarabel gets a problem that Newton's method failed on."""
