"""The flow of one solve, and its result."""
