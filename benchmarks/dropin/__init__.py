"""scikit-learn's own SVM tests, with the import changed. Run `python -m benchmarks.dropin`."""
