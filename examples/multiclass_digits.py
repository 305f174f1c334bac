"""Ten digits three ways: one-vs-one, one-vs-rest and a DAG, with every binary problem certified."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import svmqp

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X, y, test_size=0.25, random_state=42, stratify=y)
scaler = StandardScaler().fit(X)
X, X_test = scaler.transform(X), scaler.transform(X_test)

models = {}
for scheme in ("ovo", "ovr", "dag"):
    model = models[scheme] = svmqp.SVC(C=10, gamma=0.001, multiclass=scheme).fit(X, y)
    print(
        f"{scheme}: {(model.predict(X_test) == y_test).sum()} of {len(y_test)} right; "
        f"{len(model.solutions_)} problems, {len(model.support_)} support vectors, "
        f"worst KKT residual {model.kkt_.worst:.0e}"
    )

pairs = dict(zip(models["ovo"].kkt_.names, models["ovo"].solutions_, strict=True))
hardest = min(pairs, key=lambda name: pairs[name].margin_width)
print(f"\nThe pair with the narrowest margin is {hardest}:\n{pairs[hardest]}")

print(f"\nThe DAG's path for a {y_test[0]}:")
for first, last, winner in models["dag"].decision_path(X_test[:1])[0]:
    print(f"  {first} v {last}: {winner}")
