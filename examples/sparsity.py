"""LS-SVM against SVM: much the same accuracy, but least squares keeps every row."""

import matplotlib.pyplot as plt
from sklearn.datasets import make_moons

import svmqp

X, y = make_moons(300, noise=0.2, random_state=0)
X_test, y_test = make_moons(2000, noise=0.2, random_state=1)

figure, panels = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
for formulation, ax in zip([svmqp.SoftMargin(C=10), svmqp.LeastSquares(C=10)], panels, strict=True):
    solution = svmqp.solve(formulation, X, y, kernel=svmqp.RBF(gamma=1.0))
    accuracy = (solution.predict(X_test) == y_test).mean()
    print(f"{formulation}: {len(solution.support)} of {len(y)} rows kept, {accuracy:.1%} right")
    svmqp.plot.slackness(solution, ax=ax).set_title(str(formulation))
figure.savefig("sparsity.png")
