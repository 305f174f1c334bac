"""Numerical methods on the `Form`, for the native backend and the finish."""
