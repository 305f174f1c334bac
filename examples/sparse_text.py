"""Three topics of generated text, as sparse TF-IDF: a linear SVM, and each topic's top terms."""

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import train_test_split

import svmqp

TOPICS = {
    "cooking": "oven flour simmer garlic butter whisk roast dough season fresh",
    "football": "goal striker penalty league keeper offside tackle season pitch star",
    "space": "orbit rocket telescope lunar comet launch galaxy star crater probe",
}
FILLER = [f"word{number}" for number in range(1500)]

rng = np.random.default_rng(0)
topics = rng.choice(list(TOPICS), 450)
texts = [
    " ".join([*rng.choice(TOPICS[topic].split(), 4), *rng.choice(FILLER, 20)]) for topic in topics
]
texts, test_texts, y, y_test = train_test_split(texts, topics, random_state=0)

vectoriser = TfidfVectorizer()
X, X_test = vectoriser.fit_transform(texts), vectoriser.transform(test_texts)
terms = vectoriser.get_feature_names_out()
print(f"{X.shape[0]} texts, {X.shape[1]} terms, {X.nnz / np.prod(X.shape):.1%} of entries stored")

model = svmqp.LinearSVC().fit(X, y)
print(f"Held-out accuracy {model.score(X_test, y_test):.3f}\n\n{model.kkt_}\n")
for topic, weights, solution in zip(model.classes_, model.coef_, model.solutions_, strict=True):
    top = ", ".join(terms[weights.argsort()[::-1][:6]])
    print(f"{topic} ({len(solution.support)} support vectors): {top}")
