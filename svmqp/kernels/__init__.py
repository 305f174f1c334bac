"""Kernels, and their matrices as operators that are never formed whole."""
