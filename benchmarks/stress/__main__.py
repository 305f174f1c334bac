"""Solve generated hard problems, and judge each answer in high precision."""

import argparse
import faulthandler
import json
import sys
from pathlib import Path

import pandas as pd

from benchmarks.stress.problems import COUPLED, FORMULATIONS, generate
from benchmarks.stress.trial import OTHERS, judge_all, judge_svmqp, reference

WATCHDOG_SECONDS = 120
"""A seed that takes longer ends the run with a traceback."""
TRUTHS = "solvable", "beyond float64", "no solution", "indefinite"


def tables(results: pd.DataFrame) -> str:
    tools = [tool for tool in ("svmqp", *OTHERS) if tool in results]

    def cell(outcomes: pd.Series) -> str:
        return " / ".join(str((outcomes == word).sum()) for word in ("right", "refused", "wrong"))

    def row(name: str, part: pd.DataFrame) -> dict[str, object]:
        return {"right / refused / wrong": name, "count": len(part)} | {
            tool: cell(part[tool]) for tool in tools
        }

    solvable = results[results["truth"] == "solvable"]
    by_truth = [row(truth, results[results["truth"] == truth]) for truth in TRUTHS]
    by_kind = [row(str(kind), part) for kind, part in solvable.groupby("kind", sort=False)]
    counts = results["svmqp"].value_counts()
    return "\n\n".join(
        [
            pd.DataFrame(by_truth).to_markdown(index=False),
            "The solvable problems, by kind:",
            pd.DataFrame(by_kind).to_markdown(index=False),
            f"svmqp: {(solvable['svmqp'] == 'right').mean():.2%} of the solvable ones certified; "
            + ", ".join(f"{counts.get(word, 0)} {word}" for word in ("wrong", "hang", "crash"))
            + f"; the slowest took {results['seconds'].max():.2f} s.",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.stress", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2100, help="1 also prints the problem")
    parser.add_argument("--side", default="auto")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--alone", action="store_true", help="leave out the other tools")
    parser.add_argument("--coupled", action="store_true", help=f"svmqp on {', '.join(COUPLED)}")
    parser.add_argument("--log", type=Path, help="add to this JSON Lines file; report all of it")
    arguments = parser.parse_args()
    coupled, options = arguments.coupled, {"side": arguments.side, "backend": arguments.backend}

    for seed in range(20):  # Compiling is no hang.
        judge_svmqp(*reference(seed, coupled), **options)
    results = []
    for seed in range(arguments.start, arguments.start + arguments.count):
        faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True)
        results.append(judge_all(seed, not (arguments.alone or coupled), coupled, **options))
    faulthandler.cancel_dump_traceback_later()
    if arguments.count == 1:
        problem = generate(arguments.start, COUPLED if coupled else FORMULATIONS)
        print(problem, json.dumps(results[0], indent=2), sep="\n")
    if arguments.log:
        with arguments.log.open("a") as log:
            log.writelines(f"{json.dumps(result)}\n" for result in results)
        results = [json.loads(line) for line in arguments.log.read_text().splitlines()]
    frame = pd.DataFrame(results).drop_duplicates("seed", keep="last")
    print(tables(frame))
    faults = frame["seed"][~frame["svmqp"].isin(["right", "refused"])].tolist()
    if faults:
        print(f"Seeds with a fault: {faults}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
