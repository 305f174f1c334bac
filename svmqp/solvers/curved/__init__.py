"""Solvers for problems with smooth losses or cones."""
