"""A scikit-learn program with one import changed, and what the certificate adds to it."""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from svmqp import SVC

data = load_breast_cancer(as_frame=True)
X, X_test, y, y_test = train_test_split(
    data.data, data.target, test_size=0.25, random_state=42, stratify=data.target
)

pipeline = make_pipeline(StandardScaler(), SVC(kernel="linear"))
search = GridSearchCV(pipeline, {"svc__C": [0.01, 0.1, 1, 10]}).fit(X, y)
model = search.best_estimator_[-1]
print(f"C = {model.C}: {(search.predict(X_test) == y_test).sum()} of {len(y_test)} right\n")

print(model.kkt_, end="\n\n")
print(model.kkt_.per_row()["role"].value_counts().to_string(), end="\n\n")

print(f"The largest weights (positive means {data.target_names[1]}):")
for column in abs(model.coef_[0]).argsort()[::-1][:5]:
    print(f"  {model.coef_[0, column]:+.3f}  {X.columns[column]}")
