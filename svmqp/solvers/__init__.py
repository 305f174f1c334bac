"""Solvers behind one protocol, and the finish that makes any solver's point exact."""
