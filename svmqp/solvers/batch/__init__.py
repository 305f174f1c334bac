"""Many small duals over one kernel matrix, solved side by side."""
