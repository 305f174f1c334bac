"""Three kernels on moons and circles. Also draws the README's picture, boundary.png."""

import matplotlib.pyplot as plt
from sklearn.datasets import make_circles, make_moons

import svmqp

moons = make_moons(160, noise=0.2, random_state=3)
circles = make_circles(160, noise=0.12, factor=0.45, random_state=0)
kernels = [svmqp.Linear(), svmqp.Polynomial(3, gamma=1.0, coef0=1.0), svmqp.RBF(gamma=1.0)]

figure, panels = plt.subplots(2, 3, figsize=(16, 7), layout="constrained")
for (X, y), row in zip([moons, circles], panels, strict=True):
    for kernel, ax in zip(kernels, row, strict=True):
        solution = svmqp.solve(svmqp.SoftMargin(C=5), X, y, kernel=kernel)
        accuracy = (solution.predict(X) == y).mean()
        print(f"{kernel}: {len(solution.support)} support vectors, {accuracy:.0%} right")
        svmqp.plot.boundary(solution, X, y, ax=ax).set_title(type(kernel).__name__)
figure.savefig("kernels.png")

solution = svmqp.solve(svmqp.SoftMargin(C=5), *moons, kernel=svmqp.RBF(gamma=1.0))
figure, ax = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
svmqp.plot.boundary(solution, *moons, ax=ax).set(xticks=[], yticks=[], xlabel="", ylabel="")
figure.savefig("boundary.png", dpi=110)
