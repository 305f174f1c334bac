"""Gives each array and index of a dual, its primal and its KKT conditions a letter of its own."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import NamedTuple

from formulations import InputError
from svmqp.statements.notation import Axis, Index, Role, Tensor
from svmqp.statements.typography import GREEK, Math, raised, signs, subscripted, words

MULTIPLIERS = "αβγδημλκπσω"
INDICES = "mlprthvu"
SPARE = "spqruvhgaBDEFG"
"""For a name whose initial is taken."""
_SPELLINGS = GREEK | {"lam": "λ", "lamb": "λ", "lmbda": "λ", "lamda": "λ", "eps": "ε"}
_MARKS = {"star": "*", "*": "*", "prime": "′", "'": "′", "′": "′"}
_MARKS |= dict.fromkeys(["plus", "pos", "+"], "+") | dict.fromkeys(["minus", "neg", "-"], "−")


class Letter(NamedTuple):
    """Such as α, C₁, ξ* or ν₊."""

    stem: str
    subscript: str = ""
    mark: str = ""

    def set(self, indices: Sequence[Math] = ()) -> Math:
        """With these indices."""
        math = _set_name(self.stem)
        subscripts = [_set_name(self.subscript)] if self.subscript else []
        if self.mark in ("+", "−") and not (subscripts or indices):
            subscripts = [signs(self.mark)]
        elif self.mark:
            math = raised(math, signs(self.mark))
        whole = subscripted(math, [*subscripts, *indices])
        if self.subscript.isalpha() and len(self.subscript) > 1:
            return Math(subscripted(math + "_" + subscripts[0], indices).text, whole.latex)
        return whole


def _set_name(name: str) -> Math:
    is_symbol = re.fullmatch(r"[A-Za-z]|[0-9]+", name) or name in GREEK.values()
    return signs(name) if is_symbol else words(name)


def spelled(name: str) -> Letter | None:
    """The letter that a name spells: ν for nu, λ for lambda_, C₁ for C1 and ξ* for xi_star."""
    match = re.fullmatch(r"\\?([^\W\d_]+)_?([^\W_]*|[*+'′-])", name)
    if match is None:
        return None
    word, suffix = match.groups()
    stem = _SPELLINGS.get(word) or GREEK.get(word.removesuffix("s")) or word
    if len(stem) > 1:
        return None
    return Letter(stem, mark=_MARKS[suffix]) if suffix in _MARKS else Letter(stem, suffix)


class Letters:
    """The letter that each array and index is printed as.

    The user's wishes come first, then names that spell a letter, and then the customary letters.
    """

    def __init__(self, named: Sequence[Tensor], wishes: Mapping[str, str]) -> None:
        self._letters: dict[Tensor | Index, Letter] = {}
        self._indices: dict[Axis, list[Index]] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(2))
        """For each letter, the numbers that are left to set it apart once all others are taken."""
        self._grant(named, wishes)
        for tensor in named:
            self._take_spelled(tensor)
        self.chosen = set(self._letters)
        """The arrays whose letters are the user's, by a wish or by their names."""

    def _take_spelled(self, tensor: Tensor) -> None:
        letter = spelled(tensor.title)
        if letter and tensor not in self._letters and self._is_free(letter, tensor):
            self._letters[tensor] = letter

    def _grant(self, named: Sequence[Tensor], wishes: Mapping[str, str]) -> None:
        if not isinstance(wishes, Mapping):
            raise InputError(
                f"letters is {wishes!r}; give a dictionary, such as {{'margin': 'α'}}."
            )
        by_name: dict[str, Tensor] = {}
        for tensor in named:
            by_name.setdefault(tensor.title or tensor.label, tensor)
        by_name.pop("", None)
        for name, wish in wishes.items():
            if name not in by_name:
                raise InputError(
                    f"letters has the name {name!r}, which the declaration does not. Give letters "
                    f"for any of {list(by_name)}."
                )
            letter = spelled(wish) if isinstance(wish, str) else None
            if letter is None:
                raise InputError(
                    f"letters[{name!r}] is {wish!r}; give one letter, such as 'u', 'α', 'alpha', "
                    "'alpha*' or 'u_1'."
                )
            if not self._is_free(letter, by_name[name]):
                raise InputError(f"letters has {wish!r} twice; give each name a letter of its own.")
            self._letters[by_name[name]] = letter

    def _is_free(self, letter: Letter, owner: Tensor | Index) -> bool:
        """Whether it can be told from all others. So c₁ rules out an array c."""
        for other, taken in self._letters.items():
            if (taken.stem, taken.mark) != (letter.stem, letter.mark):
                continue
            may_be_indexed = _takes_indices(other, taken) or _takes_indices(owner, letter)
            if taken.subscript == letter.subscript or may_be_indexed:
                return False
        return True

    def _take(self, owner: Tensor | Index, stems: str, mark: str = "") -> None:
        plain = (Letter(stem, mark=mark) for stem in stems)
        numbered = (Letter(stems[0], mark=f"{mark}({k})") for k in self._numbers[stems[0]])
        free = (letter for letter in chain(plain, numbered) if self._is_free(letter, owner))
        self._letters[owner] = next(free)

    def reserve(self, tensors: Iterable[Tensor]) -> None:
        """Let these choose their letters now, in this order."""
        for tensor in tensors:
            self[tensor]

    def __getitem__(self, owner: Tensor | Index) -> Letter:
        if owner not in self._letters:
            self._take_spelled(owner)
        if owner not in self._letters:
            self._take(owner, _choices(owner), owner.mark)
        return self._letters[owner]

    def index(self, axis: Axis, k: int, choices: str = "") -> Index:
        """The k-th index that the statements use on this axis."""
        indices = self._indices.setdefault(axis, [])
        while len(indices) <= k:
            indices.append(Index(axis))
            self._take(indices[-1], choices + INDICES)
        return indices[k]


def _takes_indices(owner: Tensor | Index, letter: Letter) -> bool:
    return not letter.subscript and (isinstance(owner, Index) or bool(owner.domain.indices))


def _choices(tensor: Tensor) -> str:
    if tensor.role is Role.MULTIPLIER:
        return MULTIPLIERS
    if tensor.choices:
        return tensor.choices
    initial = tensor.title[:1]
    # An o or an l would be read as a digit, and most others are spoken for.
    is_usable = re.fullmatch("[A-Za-z]", initial) and initial not in "ijlmnoIO"
    return initial + SPARE if is_usable else SPARE
