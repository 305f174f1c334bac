"""Read a KKT report: one that holds, and one on a model whose solver stopped early."""

import matplotlib.pyplot as plt
from sklearn.datasets import make_moons
from sklearn.svm import SVC

import svmqp

X, y = make_moons(200, noise=0.25, random_state=0)
solution = svmqp.solve(svmqp.SoftMargin(C=10), X, y, kernel=svmqp.RBF(gamma=1.0))
print(solution.kkt, end="\n\n")
print(solution.kkt.per_row().loc[solution.on_margin], end="\n\n")

hasty = svmqp.audit(SVC(C=10, gamma=1.0, tol=0.5).fit(X, y), X, y)
print(hasty)
assert solution.kkt.ok
assert not hasty.ok

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
svmqp.plot.slackness(solution, ax=left)
svmqp.plot.slackness(hasty, ax=right)
figure.savefig("kkt_report.png")
