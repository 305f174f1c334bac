"""Numerical methods on the `Dual`, for the native backend and the finish."""
