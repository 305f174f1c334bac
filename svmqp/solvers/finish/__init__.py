"""The exact finish: from any backend's point to one whose active set is exact."""
