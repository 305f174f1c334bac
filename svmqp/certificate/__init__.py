"""The KKT check. It sees the data, the declaration and a point, and nothing of any solver."""
