"""The kernels' tolerances and tuning constants. Costs are rough nanoseconds for a float32 entry."""

from typing import Any

import numpy as np

# Pieces of work
TILE = 1 << 20
"""Entries of K that one thread holds at a time, 8 MB."""
FEWEST_ROWS = 16
"""The fewest rows in a tile, so that a kernel function's own overhead is shared."""
SUMMED_ROWS = 64
"""Rows of a table that make one partial sum. A thread takes no fewer."""
PIECE_ROWS = 192
"""Each piece lays out the columns anew, which so many rows repay."""
SHORTEST_PIECE = 1.5e5
"""A piece of this cost pays for its thread."""
LONGEST_PIECE = 6e7
"""A piece of this cost is short enough for Ctrl-C."""
PIECES = 8
"""Between those limits, enough pieces to even out the threads."""
ROW_COST = 20
"""The cost of starting on a row, whatever its length."""
CALL_COST = 30_000
"""The cost of the Python code around one product."""
COLUMN_COST = 0.015
"""The further cost of an entry for each column of weights."""
FEWEST_COLUMNS = 64
"""A product with fewer columns of K still pays for a whole vector of them."""

# The cache
UNKNOWN_COST = 10.0
"""The cost assumed for an entry of a kernel that runs in NumPy or in the user's code."""
COSTLY = 3.0
"""From this cost on, an entry is worth keeping even for one solve."""
STREAMED = 0.15
"""The cost of reading an entry along a row in memory."""
GATHERED = 1.0
"""The cost of picking an entry out of a row in memory."""
STREAMED_PER_GATHERED = 5
"""So many entries are read along a row in the time that one is picked out of it."""
CACHED = 2 * GATHERED
"""The cost of an entry that is stored and then read. Cheaper ones are computed afresh."""
MIRRORED = 4.0
"""From this cost on, copying an entry from its mirror image beats computing it."""
MIRRORED_SUPPORT = 1024
"""Symmetry pays in a product once it has this many columns."""
MIRRORED_SHARE = 1 / 4
"""Symmetry pays only if this share of the entries have their mirror images at hand."""
STRIP = 512
"""Rows computed together for symmetry or for the cache. A smaller matrix is never cached."""
CACHE_SHARE = 1 / 4
"""The cache's share of the memory limit; the rest is for the finish's matrices."""
FILL_SHARE = 1 / 3
"""Once this share of the rows is held, most will be wanted, and they are cheaper together."""
WORTH_SHARING = 1.5 * STREAMED
"""From this cost on, products with a whole float64 matrix save more than writing it costs."""
SHARED_SOLVES = 10
"""From this many solves on, a whole float64 matrix saves more than it costs."""

# Precision
SAFE_NORM = 32.0
"""|a|² + |b|² − 2⟨a, b⟩ loses about log₂ of the norms in bits. Beyond this norm, the entries that
are large enough to matter are computed again from differences."""
SMALL_NORM = 4.0
"""Below this gamma·‖x‖², centring the points would save no more than two bits."""
OFF_CENTRE = 0.9
"""Unless the mean has this share of the rows' squared length, a shift gains less than a digit."""
FLOAT32_RANGE = 1e15
"""Beyond this, a product of two values may overflow float32."""
DIAGONAL_SLACK = 1.01
"""Rounded entries may exceed the Cauchy-Schwarz bound by this factor."""

# Dense or sparse storage
SMALL_MATRIX = 100_000
"""Up to this many entries, sparse storage costs more than it saves."""
FEW_FEATURES = 32
"""Up to this many columns, too, sparse storage costs more than it saves."""
SPARSE_SHARE = 0.15
"""Features with a smaller share of nonzeros are compressed."""
DENSE_SHARE = 2 * SPARSE_SHARE
"""Features with a larger share are expanded. Between the two, a conversion does not pay."""
SCATTER_SHARE = 0.05
"""Rows with more nonzeros than this never gain from meeting sparse columns."""
COPIED_SHARE = 1 / 4
"""For more of the rows than this, multiplying all of them beats copying those wanted."""
FULL_COLUMN = 0.9
"""With this share of nonzeros, a shift that fills in the rest costs little."""


def tile_rows(columns: int) -> int:
    """How many rows with so many columns make one tile."""
    return max(TILE // max(columns, 1), FEWEST_ROWS)


def cost_in(dtype: Any, entry_cost: float) -> float:
    """The cost of an entry in this type, given that of one in float32."""
    return float(entry_cost * np.dtype(dtype).itemsize / np.dtype(np.float32).itemsize)


def dense_cost(d: int) -> float:
    """The cost of an entry between dense rows of d features. It is fitted to timings."""
    return 0.15 + 0.009 * d


def panel_cost(d: int, nonzeros: float) -> float:
    """The cost of an entry between a sparse row with so many nonzeros, and a dense column."""
    return 0.2 + 0.015 * nonzeros * (1 + d / 400) + d / 2000


def scatter_cost(shared: float) -> float:
    """The cost of an entry between sparse rows with `shared` nonzero features in common."""
    return 0.35 + 0.8 * shared
