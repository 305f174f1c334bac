"""The compiled loops of the labelling models: Viterbi's algorithm, and the rows of constraints.

Viterbi's algorithm finds the best labels of a chain by the recursion

    best[t, b] = scores[t, b] + max over a of (best[t − 1, a] + transition[a, b]).

Sequence i spans positions starts[i]:starts[i + 1].
"""

import numpy as np

from formulations.contract import Array
from svmqp.runtime.compiling import compiled


@compiled
def _advance(previous: Array, transition: Array, best: Array) -> None:
    """Set best[b] = max over a of previous[a] + transition[a, b]."""
    best[:] = -np.inf
    for a in range(len(previous)):
        score = previous[a]
        for b in range(len(best)):
            candidate = score + transition[a, b]
            best[b] = candidate if candidate > best[b] else best[b]


@compiled
def _predecessor(previous: Array, transition: Array, label: int) -> int:
    """Return the a that maximises previous[a] + transition[a, label].

    It is found on the way back, and not stored, so that the forward loop can be vectorised.
    """
    best = 0
    for a in range(1, len(previous)):
        if previous[a] + transition[a, label] > previous[best] + transition[best, label]:
            best = a
    return best


@compiled
def viterbi(scores: Array, transition: Array, starts: Array) -> Array:
    """Return the y that maximises Σ scores[t, yₜ] + Σ transition[yₜ, yₜ₊₁].

    Overwrites `scores`.
    """
    labels = np.empty(len(scores), np.intp)
    best = np.empty(len(transition))
    for i in range(len(starts) - 1):
        first = starts[i]
        last = starts[i + 1] - 1
        if last < first:
            continue
        for t in range(first + 1, last + 1):
            _advance(scores[t - 1], transition, best)
            for b in range(len(best)):
                scores[t, b] += best[b]
        labels[last] = scores[last].argmax()
        for t in range(last, first, -1):
            labels[t - 1] = _predecessor(scores[t - 1], transition, labels[t])
    return labels


@compiled
def _best_by_errors(scores: Array, transition: Array, truth: Array) -> Array:
    """Return table[t, e, b], the best score up to t of labels that end in b and have e errors."""
    length, n_labels = scores.shape
    table = np.full((length, length + 1, n_labels), -np.inf)
    best = np.zeros(n_labels)
    for t in range(length):
        for errors in range(t + 1):
            if t > 0:
                _advance(table[t - 1, errors], transition, best)
            for b in range(n_labels):
                errors_after = errors if b == truth[t] else errors + 1
                table[t, errors_after, b] = best[b] + scores[t, b]
    return table


@compiled
def slack_viterbi(scores: Array, transition: Array, truth: Array) -> Array:
    """Return one sequence's labels that maximise errors·(1 + score − the truth's score).

    The state is a label and the number of errors so far, so the work is quadratic in the length.
    """
    length = len(scores)
    labels = truth.copy()
    if not length:
        return labels
    table = _best_by_errors(scores, transition, truth)
    true_score = scores[0, truth[0]]
    for t in range(1, length):
        true_score += scores[t, truth[t]] + transition[truth[t - 1], truth[t]]

    errors = 0
    largest_violation = 0.0
    for count in range(1, length + 1):
        violation = count * (1 + table[-1, count].max() - true_score)
        if violation > largest_violation:
            errors = count
            largest_violation = violation

    labels[-1] = table[-1, errors].argmax()
    for t in range(length - 1, 0, -1):
        if labels[t] != truth[t]:
            errors -= 1
        labels[t - 1] = _predecessor(table[t - 1, errors], transition, labels[t])
    return labels


@compiled
def _merge_repeats(entries: Array, columns: Array, start: int, end: int, sums: Array) -> int:
    """Add up the entries of start:end that share a column, drop zeros, and return the new end.

    `sums` is a workspace with a zero for each column, and is left so.
    """
    for k in range(start, end):
        sums[columns[k]] += entries[k]
    used = start
    for k in range(start, end):
        column = columns[k]
        entries[used] = sums[column]
        columns[used] = column
        sums[column] = 0.0
        if entries[used] != 0:
            used += 1
    return used


@compiled
def _most_entries(indptr: Array, starts: Array, truth: Array, owner: Array, labels: Array) -> int:
    """Bound the entries of `differences`. A wrong label changes its features and 2 transitions."""
    count = 0
    place = 0
    for i in owner:
        for t in range(starts[i], starts[i + 1]):
            if labels[place] != truth[t]:
                n_nonzeros = indptr[t + 1] - indptr[t]
                count += 2 * (n_nonzeros + 2)
            place += 1
    return count


@compiled
def differences(
    X: tuple[Array, Array, Array],
    shape: tuple[int, int],
    has_transitions: bool,
    starts: Array,
    truth: Array,
    owner: Array,
    labels: Array,
) -> tuple[Array, Array, Array]:
    """Return Ψ(xᵢ, yᵢ) − Ψ(xᵢ, y) for each owner i. Their outputs y lie end to end in `labels`.

    X and the result are CSR triples, the result with its columns in no order. `shape` is (labels,
    features).
    """
    data, indices, indptr = X
    n_labels, n_features = shape
    n_emissions = n_labels * n_features
    n_transitions = n_labels * n_labels if has_transitions else 0
    capacity = _most_entries(indptr, starts, truth, owner, labels)
    entries = np.empty(capacity)
    columns = np.empty(capacity, np.int64)
    ends = np.zeros(len(owner) + 1, np.int64)
    sums = np.zeros(n_emissions + n_transitions)
    used = 0
    place = 0  # In `labels`, of position t.
    for row, i in enumerate(owner):
        for t in range(starts[i], starts[i + 1]):
            wrong_label = labels[place] != truth[t]
            wrong_transition = False
            if has_transitions and t > starts[i]:
                wrong_transition = wrong_label or labels[place - 1] != truth[t - 1]
            for sign, y, at in ((1.0, truth, t), (-1.0, labels, place)):
                if wrong_label:
                    for k in range(indptr[t], indptr[t + 1]):
                        entries[used] = sign * data[k]
                        columns[used] = y[at] * n_features + indices[k]
                        used += 1
                if wrong_transition:
                    entries[used] = sign
                    columns[used] = n_emissions + y[at - 1] * n_labels + y[at]
                    used += 1
            place += 1
        used = _merge_repeats(entries, columns, ends[row], used, sums)
        ends[row + 1] = used
    return entries[:used], columns[:used], ends
