"""The benchmark's data: public sets from a folder, or generated stand-ins of the same shapes."""

import lzma
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.datasets import (
    load_digits,
    load_svmlight_file,
    make_blobs,
    make_classification,
    make_friedman1,
)
from sklearn.preprocessing import normalize, scale

# name: rows, features, classes (0 for regression)
SHAPES = {
    "a9a": (32561, 123, 2),
    "a9a.t": (16281, 123, 2),
    "banana": (5300, 2, 2),
    "cadata": (20640, 8, 0),
    "cod-rna": (59535, 8, 2),
    "cpusmall": (8192, 12, 0),
    "heart_scale": (270, 13, 2),
    "letter": (16000, 16, 26),
    "letter.t": (4000, 16, 26),
    "magic": (19020, 10, 2),
    "phishing": (11055, 68, 2),
    "shuttle": (43500, 9, 2),
    "sms_tfidf": (5574, 8713, 2),
    "spambase": (4601, 57, 2),
    "svmguide1": (3089, 4, 2),
    "svmguide1.t": (4000, 4, 2),
    "usps": (7291, 256, 10),
    "usps.t": (2007, 256, 10),
    "w8a": (49749, 300, 2),
}


class Blobs(NamedTuple):
    classes: int
    rows_each: int
    features: int
    spread: float


def generated(rows, features, classes=2):
    if not classes:
        return make_friedman1(rows, features, noise=1.0, random_state=0)
    if features > 5000:
        return (
            generated_text(rows, features) if classes == 2 else hashed_text(rows, features, classes)
        )
    informative = min(features, 10)
    X, y = make_classification(
        rows,
        features,
        n_informative=informative,
        n_redundant=0,
        n_classes=classes,
        flip_y=0.02,
        random_state=0,
    )
    return scale(X), y


def generated_text(rows, features, words=40):
    """TF-IDF rows over a Zipf vocabulary, labelled by a noisy linear rule."""
    rng = np.random.default_rng(0)
    frequency = 1 / np.arange(10, features + 10)
    terms = rng.choice(features, rows * words, p=frequency / frequency.sum())
    weights = np.log(frequency[0] / frequency[terms]) + 1
    places = np.arange(rows, dtype=np.int32).repeat(words), terms.astype(np.int32)
    X = normalize(sparse.csr_matrix((weights, places), (rows, features)))
    score = X @ rng.normal(size=features) + 0.3 * rng.normal(size=rows)
    return X, np.sign(score - np.median(score))


def hashed_text(rows, features, classes):
    """Such rows with their words scattered over the columns, as a hash does, and many classes."""
    X, _ = generated_text(rows, features)
    rng = np.random.default_rng(1)
    used = np.unique(X.indices)
    y = (X[:, used] @ rng.normal(size=(len(used), classes))).argmax(axis=1)
    return X[:, rng.permutation(features)].sorted_indices(), y


def load(source, folder, *, standardise=False, rows=None, keep_sparse=False):
    """Shuffled rows of a named set, or of a generated one if `source` is a shape."""
    if isinstance(source, Blobs):
        sizes = [source.rows_each] * source.classes
        X, y = make_blobs(sizes, source.features, cluster_std=source.spread, random_state=0)
    elif source == "digits":
        X, y = load_digits(return_X_y=True)
    elif not isinstance(source, str):
        X, y = generated(*source)
    elif folder is None:
        X, y = generated(*SHAPES[source])
    else:
        plain = Path(folder, source)
        with open(plain, "rb") if plain.exists() else lzma.open(f"{plain}.svm.xz") as file:
            X, y = load_svmlight_file(file)
        X.indices, X.indptr = sparse.safely_cast_index_arrays(X)
    order = np.random.default_rng(0).permutation(len(y))[:rows]
    X, y = X[order], y[order]
    if sparse.issparse(X) and not keep_sparse:
        X = X.toarray()
    if standardise:
        X, y = scale(X), scale(y) if SHAPES[source][2] == 0 else y
    return X, y
