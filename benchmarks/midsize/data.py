"""Samples of the public data sets."""

from functools import cache
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.preprocessing import scale

from benchmarks.speed.data import load

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "data"

TWO_CLASSES = "a9a", "banana", "cod-rna", "magic", "phishing", "spambase", "svmguide1", "w8a"
SEVERAL_CLASSES = "letter", "shuttle", "usps"
TARGETS = "cadata", "cpusmall", "wine"


@cache
def _whole(name, folder):
    if name == "wine":
        table = np.loadtxt(Path(folder, "winequality-red.csv"), delimiter=";", skiprows=1)
        return table[:, :-1], table[:, -1]
    return load(name, folder, keep_sparse=True)


def labels(name, folder):
    """The label or target of every row of a set."""
    return _whole(name, folder)[1]


def take(name, folder, rows, standardise=True):
    """These rows of a set, with dense features."""
    X, y = _whole(name, folder)
    X = X[rows]
    y = y[rows]
    if sparse.issparse(X):
        X = X.toarray()
    if standardise:
        X = scale(X)
    if standardise and name in TARGETS:
        y = scale(y)
    return X, y


def sample(name, folder, count):
    """A fixed sample of a set, standardised."""
    order = np.random.default_rng(0).permutation(len(labels(name, folder)))
    return take(name, folder, order[:count])


def ranks(y, count=5):
    """Each target's place among `count` groups of about equal size."""
    cuts = np.quantile(y, np.arange(1, count) / count)
    return np.searchsorted(cuts, y)
