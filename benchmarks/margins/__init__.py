"""Times formulations other than the two-class margin."""
