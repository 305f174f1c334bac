"""`LinearSVC` solves scikit-learn's problem, so its bound holds. That is slow to import."""

from sklearn.svm import l1_min_c

__all__ = ["l1_min_c"]
