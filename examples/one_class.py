"""Novelty detection. With an RBF kernel, the one-class SVM and SVDD find the same region."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_blobs

import svmqp

X, _ = make_blobs(200, centers=[[-2, -1], [2, 1.5]], cluster_std=[0.9, 0.6], random_state=0)
one_class = svmqp.solve(svmqp.OneClass(nu=0.1), X, kernel=svmqp.RBF(gamma=0.3))
same = svmqp.solve(svmqp.SVDD(nu=0.1), X, kernel=svmqp.RBF(gamma=0.3))
ball = svmqp.solve(svmqp.SVDD(nu=0.1), X)
print(one_class)
print("Inlier (+1) or outlier (-1):", one_class.predict([[-2, -1], [3, -3]]))
assert np.array_equal(one_class.support, same.support)

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
svmqp.plot.one_class(one_class, X, ax=left).set_title("One-class SVM, RBF kernel")
svmqp.plot.one_class(ball, X, ax=right).set_title("SVDD, linear kernel")
figure.savefig("one_class.png")
