"""The training rows that most influence one prediction, held to a fit without each of them."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

import svmqp

X, y = load_breast_cancer(return_X_y=True)
X = scale(X)
(X, y), patient = (X[:500], y[:500]), X[[514]]
formulation, kernel = svmqp.SoftMargin(C=1.0), svmqp.RBF(gamma=0.03)

at = svmqp.sensitivity(formulation, X, y, kernel)
g = at.solution.decision_function(patient)[0]
influence = at.gradient(patient, [1.0]).sample_weight
print(f"g = {g:.4f}. Leaving out one row changes it by:\nrow  class  first order  exactly")
for row in np.argsort(-np.abs(influence))[:5]:
    without = svmqp.solve(formulation, X, y, kernel, sample_weight=np.arange(len(y)) != row)
    change = without.decision_function(patient)[0] - g
    print(f"{row:3}  {y[row]:5}  {-influence[row]:11.4f}  {change:7.4f}")
