"""Tag noisy sequences with a chain, and see what its transitions add."""

import numpy as np

import svmqp

random = np.random.default_rng(0)
N_TAGS = 4


def sequence() -> tuple[np.ndarray, np.ndarray]:
    """Tags that mostly run 0, 1, 2, 3, 0, ..., each seen through heavy noise."""
    steps = random.choice([1, 0], size=random.integers(5, 15), p=[0.9, 0.1])
    tags = (random.integers(N_TAGS) + steps.cumsum()) % N_TAGS
    return np.eye(N_TAGS)[tags] + 0.7 * random.normal(size=(len(tags), N_TAGS)), tags


X, y = zip(*(sequence() for _ in range(600)), strict=True)
train, test = slice(300), slice(300, None)

chain = svmqp.Chain(N_TAGS)
tagger = svmqp.StructuredSVM(chain, C=0.1).fit(X[train], y[train])
print(tagger.kkt_)
print("\nTransition weights, from row to column:")
print(chain.transition(tagger.w_).round(2))

print("\nThe first support vectors, each a wrong tagging of a training sequence:")
for example, output, multiplier in list(tagger.support_)[:3]:
    print(f"  {y[example]} as {output}, multiplier {multiplier:.3f}")

alone = svmqp.StructuredSVM(svmqp.Multiclass(N_TAGS), C=0.1)
alone.fit(np.concatenate(X[train]), np.concatenate(y[train]))
by_position = alone.score(np.concatenate(X[test]), np.concatenate(y[test]))
print(f"\nAccuracy of the chain: {tagger.score(X[test], y[test]):.3f}")
print(f"Position by position:  {by_position:.3f}")
