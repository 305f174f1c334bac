"""The results as Markdown tables."""

import pandas as pd

from benchmarks.midsize.problems import WITH_NORMS, formulation_of

OUTCOMES = "certified", "rounding", "no solution", "refused", "overran", "crashed"
ANSWERED = OUTCOMES[:3]
QUANTILES = {"median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1.0}


def line(result):
    """One problem's result, to print as the run goes."""
    text = "{key}: {outcome} on {backend} in {seconds:.3g} s, {megabytes:.0f} MB; {problem}"
    text = text.format_map(result)
    if "message" in result:
        text += "\n    " + result["message"][:200]
    return text


def _markdown(rows):
    return pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True)


def _summary(name, part):
    """A problem that overran counts at the cap, and is never within 100 times the median."""
    row = {"problems": name, "count": len(part)}
    for outcome in OUTCOMES:
        row[outcome] = f"{(part['outcome'] == outcome).mean():.1%}"
    seconds = part["seconds"]
    for label, quantile in QUANTILES.items():
        row[label] = f"{seconds.quantile(quantile):.3g} s"
    within = (seconds <= 100 * seconds.median()) & (part["outcome"] != "overran")
    row["within 100 × median"] = f"{within.mean():.1%}"
    row["peak"] = f"{part['megabytes'].max():.0f} MB"
    row["backends"] = ", ".join(f"{n} {name}" for name, n in part["backend"].value_counts().items())
    return row


def summaries(results):
    """Of drawn problems: in all, by backend and by formulation."""
    frame = pd.DataFrame(results)
    kinds = frame["key"].map(formulation_of)
    has_norm = kinds.map(lambda kind: kind in WITH_NORMS)
    groups = {"all": frame, "no norm of w": frame[~has_norm], "a norm of w": frame[has_norm]}
    for backend, part in frame.groupby("backend"):
        groups[f"backend {backend}"] = part
    totals = [_summary(name, part) for name, part in groups.items() if len(part)]
    by_name = frame.groupby(kinds.map(lambda kind: kind.__name__), sort=False)
    each = [_summary(name, part) for name, part in by_name]
    unanswered = frame["key"][~frame["outcome"].isin(ANSWERED)]
    seeds = " ".join(map(str, unanswered)) or "none"
    return f"{_markdown(totals)}\n\n{_markdown(each)}\n\nRefused, overran or crashed: {seeds}"


def _speed(result, peer):
    """The peer's time over svmqp's. If one of them overran, that is only a bound."""
    ratio = f"{peer['seconds'] / result['seconds']:.3g}x"
    if result["outcome"] == "overran":
        return "unknown" if peer["outcome"] == "overran" else f"under {ratio}"
    return f"over {ratio}" if peer["outcome"] == "overran" else ratio


def one_by_one(results, peers):
    """A row for each problem, beside the peer's result under the same key, if there is one."""
    rows = []
    for result in results:
        row = {name: str(result[name]) for name in ("key", "problem", "outcome", "backend")}
        row["svmqp"] = f"{result['seconds']:.3g} s"
        row["peak"] = f"{result['megabytes']:.0f} MB"
        peer = peers.get(result["key"])
        if peer:
            row["plain cvxpy"] = f"{peer['seconds']:.3g} s, {peer['outcome']}"
            row["speed"] = _speed(result, peer)
        rows.append(row)
    return _markdown(rows)
