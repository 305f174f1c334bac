"""What is timed. Parameters are scikit-learn's, and every tool gets the same ones."""

from dataclasses import dataclass, field

from benchmarks.speed.data import Blobs

KERNEL_PEERS = ("scikit-learn", "intelex")


@dataclass(frozen=True)
class Case:
    name: str
    source: object
    parameters: dict
    estimator: str = "SVC"
    peers: tuple = KERNEL_PEERS
    tool: str = "svmqp"
    loading: dict = field(default_factory=dict)


STD = {"standardise": True}
SPARSE = {"keep_sparse": True}
LINEAR = {"kernel": "linear", "C": 1}
SKLEARN = ("scikit-learn",)
"""For many pairs, on which intelex is several times slower still."""
INTELEX = ("intelex",)
"""For the large hard cases, to keep the run short."""
CVXPY = ("cvxpy osqp", "cvxpy clarabel")


def rbf(C, gamma, **more):
    return {"C": C, "gamma": gamma, **more}


def magic(rows):
    return {"standardise": True, "rows": rows}


GROUPS = {
    "kernel": [
        Case("spambase", "spambase", rbf(10, 1 / 57), loading=STD),
        Case("banana", "banana", rbf(10, 1), loading=STD),
        Case("phishing", "phishing", rbf(10, 0.1)),
        Case("magic", "magic", rbf(10, 0.1), loading=STD),
        Case("cod-rna, 30,000 rows", "cod-rna", rbf(10, 0.125), loading=STD | {"rows": 30000}),
        Case("a9a, dense", "a9a", rbf(1, 0.05)),
        Case("w8a, sparse", "w8a", rbf(10, 0.05), loading=SPARSE),
        Case("sms_tfidf, sparse", "sms_tfidf", rbf(10, 1), loading=SPARSE),
        Case("phishing, cubic", "phishing", rbf(10, 1, kernel="poly", coef0=1)),
        Case("magic, NuSVC", "magic", {"nu": 0.35, "gamma": 0.1}, "NuSVC", loading=STD),
        Case("cadata, SVR", "cadata", rbf(1, 0.125, epsilon=0.1), "SVR", loading=STD),
        Case("cpusmall, NuSVR", "cpusmall", rbf(1, 1 / 12, nu=0.5), "NuSVR", loading=STD),
        Case(
            "shuttle, one-class",
            "shuttle",
            {"nu": 0.05, "gamma": 1 / 9},
            "OneClassSVM",
            peers=("scikit-learn",),
            loading=STD,
        ),
    ],
    "untuned": [  # No constant was chosen by these.
        Case("svmguide1.t", "svmguide1.t", rbf(2, 0.5), loading=STD),
        Case("a9a.t, 12,000 rows", "a9a.t", rbf(3, 0.02), loading={"rows": 12000}),
        Case("cod-rna, 6,000 rows", "cod-rna", rbf(1, 0.5), loading=STD | {"rows": 6000}),
        Case("generated 5,000 × 30", (5000, 30), rbf(1, 1 / 30)),
        Case("generated 15,000 × 12", (15000, 12), rbf(10, 1 / 12)),
        Case("generated 8,000 × 100", (8000, 100), rbf(1, 0.01)),
        Case("generated 8,000 × 10, SVR", (8000, 10, 0), rbf(10, 1, epsilon=0.5), "SVR"),
    ],
    "wide": [
        Case("generated 5,000 × 512", (5000, 512), rbf(1, 1 / 512), peers=INTELEX),
        Case("generated 10,000 × 784", (10000, 784), rbf(10, 1 / 784), peers=INTELEX),
    ],
    "other kernels": [  # A peer gets the matrix, and is timed with its making.
        Case(f"{source}, {name}", source, rbf(10, gamma, kernel=name), loading=STD | {"rows": 8000})
        for source, gamma in (("magic", 0.1), ("spambase", 1 / 57))
        for name in ("laplacian", "rbf + poly", "rbf * poly")
    ],
    "multiclass": [
        Case("letter", "letter", rbf(10, 0.25), peers=SKLEARN, loading=STD),
        Case("usps", "usps", rbf(10, 1 / 128)),
        Case("shuttle, 11,000 rows", "shuttle", rbf(10, 1 / 9), loading=STD | {"rows": 11000}),
        Case("digits", "digits", rbf(1, 4e-4)),
        Case("10 blobs of 800 rows", Blobs(10, 800, 20, 3), rbf(1, 1e-3)),
        Case("40 blobs of 30 rows", Blobs(40, 30, 20, 4), rbf(1, 1e-3), peers=SKLEARN),
        Case("80 blobs of 4 rows", Blobs(80, 4, 10, 1), rbf(1, 3e-3), peers=SKLEARN),
        # The constants were not tuned on these.
        Case("untuned: letter.t", "letter.t", rbf(1, 1 / 16), peers=SKLEARN, loading=STD),
        Case("untuned: usps.t, cubic", "usps.t", rbf(10, 1 / 256, kernel="poly", coef0=1)),
        Case("untuned: 6 blobs of 1,500 rows", Blobs(6, 1500, 8, 3), rbf(10, 0.01)),
        Case("untuned: generated 6,000 × 40", (6000, 40, 8), rbf(3, 1 / 40)),
        Case("untuned: 60 blobs of 3 rows", Blobs(60, 3, 5, 2), rbf(10, 0.05), peers=SKLEARN),
    ],
    "hard": [
        Case("magic, C 1000", "magic", rbf(1000, 0.1), peers=INTELEX, loading=STD),
        Case("spambase, C 1000", "spambase", rbf(1000, 1 / 57), loading=STD),
        Case("magic, γ 3: mostly free", "magic", rbf(10, 3), peers=INTELEX, loading=STD),
    ],
    "linear": [
        Case("a9a", "a9a", LINEAR, peers=("LinearSVC",), loading=SPARSE),
        Case("w8a", "w8a", LINEAR, peers=("LinearSVC",), loading=SPARSE),
        Case("cod-rna", "cod-rna", LINEAR, peers=("LinearSVC",), loading=STD),
        Case("generated 200,000 × 50", (200000, 50), LINEAR, peers=("LinearSVC",)),
    ],
    "LinearSVC": [
        Case(str(source), source, {}, "LinearSVC", SKLEARN, loading=loading)
        for source, loading in (
            *((source, SPARSE) for source in ("a9a", "w8a", "sms_tfidf")),
            *((source, STD) for source in ("cod-rna", "spambase", "letter")),
            ((2000, 2**20, 20), SPARSE),
            ((20000, 50000), SPARSE),
        )
    ],
    "text": [
        Case("sms_tfidf", "sms_tfidf", LINEAR, loading=SPARSE),
        Case("generated 100,000 × 50,000", (100000, 50000), LINEAR, peers=(), loading=SPARSE),
    ],
    "cvxpy": [
        Case("magic, 2,000 rows", "magic", rbf(10, 0.1), peers=CVXPY, loading=magic(2000)),
        *(
            Case(
                f"the same on {solver}",
                "magic",
                rbf(10, 0.1),
                peers=(f"cvxpy {solver}",),
                tool=f"svmqp {solver}",
                loading=magic(2000),
            )
            for solver in ("osqp", "clarabel")
        ),
    ],
    "pinball": [
        Case(
            "magic, 3,000 rows",
            "magic",
            rbf(1, 0.1, tau=0.5),
            "Pinball",
            CVXPY,
            loading=magic(3000),
        ),
        Case(
            "magic, 10,000 rows", "magic", rbf(1, 0.1, tau=0.5), "Pinball", (), loading=magic(10000)
        ),
    ],
    "small": [  # No constant was chosen by these.
        Case("heart_scale", "heart_scale", rbf(1, 1 / 13)),
        *(
            Case(
                f"{source}, {rows} rows, {estimator}",
                source,
                {},
                estimator,
                SKLEARN,
                loading=STD | {"rows": rows},
            )
            for source, estimator in (
                ("svmguide1", "SVC"),
                ("cod-rna", "NuSVC"),
                ("cpusmall", "SVR"),
            )
            for rows in (150, 300, 500)
        ),
    ],
    "memory": [
        Case(f"generated {rows:,} × 20", (rows, 20), rbf(1, 0.05), peers=())
        for rows in (20000, 50000, 100000, 200000)
    ],
}
