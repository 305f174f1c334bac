"""Mid-sized problems on real data, with the values that a grid search visits."""
