"""The reduced dual, on which the native methods work."""
