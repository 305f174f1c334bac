"""The models in model_files/version-2.zip, and what release 0.2.0 said of each.

That release wrote the archive by running this file. It never changes.
"""

import json
import tempfile
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import version_1_cases
from version_1_cases import NAMES, NEW, RBF, TARGET, TWO, X, Y, case, facts, frame

import svmqp
from svmqp.cli import main

ARCHIVE = Path(__file__).with_name("model_files") / "version-2.zip"
PRIVILEGED = {"privileged": np.round(np.cos(np.arange(30.0) ** 2).reshape(15, 2), 2)}
GRADES = pd.Categorical.from_codes(Y, ["low", "medium", "high"], ordered=True)


@dataclass(frozen=True)
class Semiparametric(svmqp.Regression):
    """It predicts with a variable and a further function of its own."""

    C: float = 1.0

    def primal(self, f, data):
        beta, h = cp.Variable(3, name="beta"), f.another("h", svmqp.RBF(2.0))
        error = data.y - f.values - f.b - data.X @ beta - h.values
        loss = data.weight @ cp.pos(cp.abs(error) - 0.1)
        return cp.Problem(cp.Minimize(f.norm2 + h.norm2 + cp.sum_squares(beta) + self.C * loss))

    def evaluate(self, new):
        return new.g + new.X @ new.variables["beta"] + new.functions["h"]


class Universum(svmqp.Classification):
    """Its function is made of points that are no training rows too."""

    def primal(self, f, data):
        loss = data.weight @ cp.pos(1 - cp.multiply(data.y, f.values + f.b))
        return cp.Problem(cp.Minimize(f.norm2 / 2 + loss + cp.norm1(f.at(NEW[:2]) + f.b)))


CASES = version_1_cases.CASES | {
    "SVR": case(lambda: svmqp.SVR(epsilon=0.4).fit(X, TARGET)),
    "frame": case(lambda: svmqp.solve(svmqp.SoftMargin(), frame(X), TWO), frame(NEW)),
    "privileged": case(
        lambda: svmqp.solve(svmqp.PrivilegedMargin(), X, TWO, RBF, extras=PRIVILEGED)
    ),
    "privileged pairs": case(
        lambda: svmqp.Classifier(svmqp.PrivilegedMargin(), RBF).fit(X, Y, extras=PRIVILEGED)
    ),
    "ordinal": case(lambda: svmqp.Classifier(svmqp.OrdinalMargin(), RBF).fit(X, GRADES)),
    "ordinal, sorted": case(lambda: svmqp.solve(svmqp.OrdinalMargin(), X, NAMES)),
    "joint": case(lambda: svmqp.Classifier(svmqp.CrammerSinger(), RBF).fit(X, NAMES)),
    "logistic": case(lambda: svmqp.Classifier(svmqp.Logistic(), RBF).fit(X, TWO)),
    "ranks": case(
        lambda: svmqp.Regressor(svmqp.RankMargin()).fit(X, Y, extras={"query": np.arange(15) // 5})
    ),
    "own evaluate": case(
        lambda: svmqp.solve(Semiparametric(), X, TARGET, RBF), formulation=Semiparametric
    ),
    "other points": case(lambda: svmqp.Classifier(Universum(), RBF).fit(X, Y)),
    "regression stream": case(lambda: svmqp.IncrementalSVR().fit(X, TARGET)),
}
COMMAND = "fit wine --scale --kernel rbf --classes 0,2 --model"

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with (
        zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED) as archive,
        tempfile.TemporaryDirectory() as folder,
    ):
        expected, file = {}, Path(folder, "model")
        for name, (make, new, _) in CASES.items():
            model = make()
            svmqp.save(model, file)
            archive.write(file, name)
            expected[name] = facts(model, new)
        main([*COMMAND.split(), str(file)])
        archive.write(file, "command")
        svmqp.save(version_1_cases.STRAY["stray"](), file)
        archive.write(file, "stray")
        archive.writestr("expected.json", json.dumps(expected))
