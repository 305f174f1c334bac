"""Readers of data files. Each returns a `Dataset`.

`libsvm_data` reads LIBSVM's text format. A table takes two steps: `cells` splits a CSV, TSV or ARFF
file into named columns, and `tables` turns those into features and targets.
"""
