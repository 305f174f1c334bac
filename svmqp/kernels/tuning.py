"""The kernels' tolerances and tuning constants. Costs are rough nanoseconds for a float32 entry."""

# Pieces of work
TILE = 1 << 20
"""Entries of K that one thread holds at a time, 8 MB."""
FEWEST_ROWS = 16
"""In a tile, so that a kernel function's own overhead is shared."""
SUMMED_ROWS = 64
"""Cached rows that a thread adds up at the least, so that the partial sums stay few."""
PIECE_ROWS = 192
"""Each piece lays out the columns anew, which so many rows repay."""
PIECE_COST = 1.5e5, 6e7
"""A piece is long enough to pay for its thread, and short enough for Ctrl-C."""
PIECES = 8
"""Between those limits, enough pieces to even out the threads."""
ROW_COST = 20
"""Of starting on a row, whatever its length."""
CALL_COST, COLUMN_COST, LANES = 30_000, 0.015, 64
"""Of one product's Python; of an entry for each column of weights; and the fewest columns of K
that a product pays for."""
STRIP_BYTES = 131_072, 24_576
"""Of the columns that dense rows meet at a time, in the second-level cache; and that sparse rows
do, in half of the first."""
SCATTER_VECTORS = 64
"""The same for sparse columns, in vectors of sums."""

# The cache
UNKNOWN_COST = 10.0
"""A kernel that runs in NumPy or in the user's code."""
COSTLY = 3.0
"""From this cost on, an entry is worth keeping even for one solve."""
STREAMED, GATHERED = 0.15, 1.0
"""Reading an entry along a row in memory, and picking it out of one."""
CACHED = 2 * GATHERED
"""An entry that has to be stored before it is read. Cheaper ones are computed afresh."""
MIRRORED = 4.0
"""From this cost on, copying an entry from its mirror image beats computing it."""
MIRRORED_SUPPORT, MIRRORED_SHARE = 1024, 1 / 4
"""Symmetry pays once this many points, and this share of all, have their mirror images at hand."""
STRIP = 512
"""Rows computed together for symmetry or for the cache. A smaller matrix is never cached."""
CACHE_SHARE = 1 / 4
"""Of the memory limit; the rest is for the finish's matrices."""
FILL_SHARE = 1 / 3
"""Once this share of the rows is held, most will be wanted, and they are cheaper together."""
SHARED_SOLVES = 10
"""From this many solves on, a whole float64 matrix saves more than it costs."""

# Precision
SAFE_NORM = 32.0
"""|a|² + |b|² − 2⟨a, b⟩ loses about log₂ of the norms in bits. Beyond this norm, the entries that
are large enough to matter are computed again from differences."""
EXPONENT_ROUNDINGS = 32
"""A bound on the rounding errors in such an exponent, so that no entry that matters is missed."""
SMALL_NORM = 4.0
"""Below this gamma·‖x‖², centring the points would save no more than two bits."""
OFF_CENTRE = 0.9
"""Unless the mean has this share of the rows' squared length, a shift gains less than a digit."""
FLOAT32_RANGE = 1e15
"""Beyond this, a product of two values may overflow float32."""
DIAGONAL_SLACK = 1.01
"""Rounded entries may exceed the Cauchy-Schwarz bound by this factor."""

# Dense or sparse storage
SMALL_MATRIX, FEW_FEATURES = 100_000, 32
"""Up to this many entries or columns, sparse storage costs more than it saves."""
SPARSE_SHARE, DENSE_SHARE = 0.15, 0.3
"""Features with fewer nonzeros than the first are compressed; with more than the second, expanded.
Between them a conversion does not pay."""
SCATTER_SHARE = 0.05
"""Rows with more nonzeros than this never gain from meeting sparse columns."""
COPIED_SHARE = 1 / 4
"""For more of the rows than this, multiplying all of them beats copying those wanted."""
FULL_COLUMN = 0.9
"""With this share of nonzeros, a shift that fills in the rest costs little."""


def tile_costs(d: int, nonzeros: float, shared: float) -> tuple[float, float, float]:
    """An entry's cost in each of `tiles`' layouts, fitted to timings.

    A row has `nonzeros` of the d features, and two rows have `shared` of them in common.
    """
    return 0.15 + 0.009 * d, 0.2 + 0.015 * nonzeros * (1 + d / 400) + d / 2000, 0.35 + 0.8 * shared
