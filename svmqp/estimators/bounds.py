"""scikit-learn's `l1_min_c`, which holds for `LinearSVC` since the problem is the same.

It has a module of its own because `sklearn.svm` is slow to import.
"""

from sklearn.svm import l1_min_c

__all__ = ["l1_min_c"]
