"""The compiled loops of the labelling models. Sequence i spans starts[i]:starts[i + 1]."""

import numpy as np

from formulations.contract import Array
from svmqp.runtime.compiling import compiled


@compiled
def _advance(previous: Array, transition: Array, best: Array) -> None:
    """best[b] = max over a of previous[a] + transition[a, b]."""
    best[:] = -np.inf
    for a in range(len(previous)):
        score = previous[a]
        for b in range(len(best)):
            candidate = score + transition[a, b]
            best[b] = candidate if candidate > best[b] else best[b]


@compiled
def _predecessor(previous: Array, transition: Array, label: int) -> int:
    """Found again on the way back, which leaves the forward loop free to vectorise."""
    best = 0
    for a in range(1, len(previous)):
        if previous[a] + transition[a, label] > previous[best] + transition[best, label]:
            best = a
    return best


@compiled
def viterbi(scores: Array, transition: Array, starts: Array) -> Array:
    """The labels that maximise Σ scores[t, yₜ] + Σ transition[yₜ, yₜ₊₁]. Overwrites `scores`."""
    labels, best = np.empty(len(scores), np.intp), np.empty(len(transition))
    for i in range(len(starts) - 1):
        first, last = starts[i], starts[i + 1] - 1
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
def slack_viterbi(scores: Array, transition: Array, truth: Array) -> Array:
    """One sequence's labels that maximise errors·(1 + score − the truth's score).

    The state is a label and the number of errors so far, so the work is quadratic in the length.
    """
    length, n_labels = scores.shape
    labels = truth.copy()
    if not length:
        return labels
    table, best = np.full((length, length + 1, n_labels), -np.inf), np.zeros(n_labels)
    true_score = 0.0
    for t in range(length):
        true_score += scores[t, truth[t]] + (transition[truth[t - 1], truth[t]] if t else 0.0)
        for errors in range(t + 1):
            if t:
                _advance(table[t - 1, errors], transition, best)
            for b in range(n_labels):
                table[t, errors + (b != truth[t]), b] = best[b] + scores[t, b]
    errors, largest = 0, 0.0
    for count in range(1, length + 1):
        violation = count * (1 + table[-1, count].max() - true_score)
        if violation > largest:
            errors, largest = count, violation
    labels[-1] = table[-1, errors].argmax()
    for t in range(length - 1, 0, -1):
        errors -= labels[t] != truth[t]
        labels[t - 1] = _predecessor(table[t - 1, errors], transition, labels[t])
    return labels


@compiled
def _merge_repeats(entries: Array, columns: Array, start: int, end: int, sums: Array) -> int:
    """Leaves one entry for each column that does not cancel, and `sums` as zero as it was."""
    for k in range(start, end):
        sums[columns[k]] += entries[k]
    used = start
    for k in range(start, end):
        column = columns[k]
        entries[used], columns[used], sums[column] = sums[column], column, 0.0
        used += entries[used] != 0
    return used


@compiled
def differences(
    X: tuple[Array, Array, Array],
    shape: tuple[int, int],
    linked: bool,
    starts: Array,
    truth: Array,
    owner: Array,
    labels: Array,
) -> tuple[Array, Array, Array]:
    """Ψ(xᵢ, yᵢ) − Ψ(xᵢ, y) for each owner i, with their outputs y end to end in `labels`.

    X and the result are CSR triples, the result with its columns in no order. `shape` is (labels,
    features), and `linked` says whether Ψ counts transitions.
    """
    data, indices, indptr = X
    n_labels, n_features = shape
    room, place = 0, 0
    for i in owner:
        for t in range(starts[i], starts[i + 1]):
            if labels[place] != truth[t]:
                room += 2 * (indptr[t + 1] - indptr[t]) + 4
            place += 1
    entries, columns = np.empty(room), np.empty(room, np.int64)
    ends = np.zeros(len(owner) + 1, np.int64)
    sums = np.zeros((n_features + linked * n_labels) * n_labels)
    used, place = 0, 0
    for row, i in enumerate(owner):
        for t in range(starts[i], starts[i + 1]):
            wrong = labels[place] != truth[t]
            link = linked and t > starts[i] and (wrong or labels[place - 1] != truth[t - 1])
            for sign, source, at in ((1.0, truth, t), (-1.0, labels, place)):
                if wrong:
                    for k in range(indptr[t], indptr[t + 1]):
                        entries[used] = sign * data[k]
                        columns[used] = source[at] * n_features + indices[k]
                        used += 1
                if link:
                    entries[used] = sign
                    columns[used] = (n_features + source[at - 1]) * n_labels + source[at]
                    used += 1
            place += 1
        ends[row + 1] = used = _merge_repeats(entries, columns, ends[row], used, sums)
    return entries[:used], columns[:used], ends
