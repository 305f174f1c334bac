"""Formulas that are written as text and as LaTeX at once.

Indices are substituted after a formula is built, so subscripts are set only by `Symbols.settled`.
Until then they are held by control characters, which `words` keeps out of a user's text.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from typing import NamedTuple, TypeAlias

from svmqp.problems.tolerances import PROPORTIONAL
from svmqp.tabular import printable

GREEK = {
    unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda"): letter
    for letter in "αβγδεζηθκλμνξπρστφχψω"
} | {name.title(): letter for name, letter in zip(("gamma", "delta", "lambda"), "ΓΔΛ", strict=True)}
_COMMANDS = {letter: rf"\{name} " for name, letter in GREEK.items()}
_LOW = dict(zip("0123456789ijlmprthvea+−", "₀₁₂₃₄₅₆₇₈₉ᵢⱼₗₘₚᵣₜₕᵥₑₐ₊₋", strict=True))
_OPEN, _NEXT, _CLOSE, _PRIVATE_USE = "\x02", "\x1f", "\x03", 0xE000
_SUBSCRIPT = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
# In math mode, where LaTeX, MathJax and KaTeX agree on what an escape means.
_ESCAPES = (
    {char: "\\" + char for char in "_%&#${} "}
    | {"\\": r"\backslash{}", "^": r"\wedge{}", "~": r"\sim{}", "-": r"\text{-}"}
    | _COMMANDS
)
_SIGNS = str.maketrans(
    {"−": "-", "≤": r"\leq ", "≥": r"\geq ", "≠": r"\neq ", "∈": r"\in ", "…": r"\ldots "}
    | {"⟨": r"\langle ", "⟩": r"\rangle ", "‖": r"\|", "²": "^2", "′": "'", "ᵀ": r"^{\top}"}
)


class Math(NamedTuple):
    text: str
    latex: str

    def within(self, text: str, latex: str | None = None) -> "Math":
        """Put in the place of the @ in each pattern."""
        latex = latex or text.translate(_SIGNS)
        return Math(text.replace("@", self.text), latex.replace("@", self.latex))

    def sub(self, *indices: "Math") -> "Math":
        low = joined(indices, _NEXT).within(f"{_OPEN}@{_CLOSE}")
        return joined([self, low], "") if indices else self

    def filled(self, *indices: "Math") -> "Math":
        return self.replaced({HOLE: joined(indices, _NEXT)})

    def bracketed(self) -> "Math":
        return self.within("(@)", r"\bigl(@\bigr)")

    def replaced(self, symbols: Mapping["Math", "Math"]) -> "Math":
        """With these in the place of some of those that `Symbols` has given out."""
        text, latex = ({ord(old.text): new[k] for old, new in symbols.items()} for k in (0, 1))
        return Math(self.text.translate(text), self.latex.translate(latex))

    def has(self, *symbols: "Math") -> bool:
        return any(one.text in self.text for one in symbols)


HOLE = Math("\x01", "\x01")
"""Where an array's indices go."""


def formula(pattern: str, *parts: Math) -> Math:
    """The pattern, with a part in the place of each {}."""
    latex = (piece.translate(_SIGNS) for piece in pattern.split("{}"))
    between = map(Math, pattern.split("{}"), latex)
    return joined(chain(*zip(between, (*parts, Math("", "")), strict=True)), "")


def spaced(*parts: Math) -> Math:
    return joined(parts, " ", r"\ ")


def words(text: str) -> Math:
    """Text, a user's included, that stays text."""
    text = printable(text)
    latex = (_ESCAPES.get(char, char if char.isascii() else rf"\text{{{char}}}") for char in text)
    return Math(text, rf"\mathrm{{{''.join(latex)}}}")


def symbol(name: str) -> Math:
    if name.endswith("_star"):
        return symbol(name.removesuffix("_star")).within("@*", "@^{*}")
    if (letter := GREEK.get(name.removesuffix("_"), name)) in _COMMANDS:
        return Math(letter, _COMMANDS[letter])
    return Math(name, name) if re.fullmatch("[A-Za-z]", name) else words(name)


def number(value: float) -> Math:
    text = f"{value:.6g}"
    digits, _, power = text.partition("e")
    latex = rf"{digits}\cdot 10^{{{int(power)}}}" if power else text
    return Math(text.replace("-", "−"), latex.replace("inf", r"\infty"))


def joined(parts: Iterable[Math], text: str, latex: str | None = None) -> Math:
    parts, latex = list(parts), latex or text.translate(_SIGNS)
    return Math(text.join(p.text for p in parts), latex.join(p.latex for p in parts))


class Symbols:
    """Gives out letters that are not in use. Each is one character until it is settled."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {symbol(name).text for name in taken}
        self._letters: dict[Math, Math] = {}
        self.legend: dict[Math, Math] = {}
        """The line that explains a letter."""

    def fresh(self, letters: str) -> Math:
        spare = (symbol(letters[0]).within(f"@{k}", f"{{@_{{{k}}}}}") for k in count(2))
        found = next(s for s in chain(map(symbol, letters), spare) if s.text not in self._taken)
        self._taken.add(found.text)
        held = Math(*[chr(_PRIVATE_USE + len(self._letters))] * 2)
        self._letters[held] = found
        return held

    def settled(self, math: Math) -> Math:
        text, latex = math.replaced(self._letters)
        while _OPEN in text:
            text, latex = _SUBSCRIPT.sub(_low_text, text), _SUBSCRIPT.sub(_low_latex, latex)
        return Math(text, latex)


def _low_text(match: re.Match[str]) -> str:
    indices = match[1].replace(" ", "").split(_NEXT)
    if set("".join(indices)) - set(_LOW):
        return f"[{match[1].replace(_NEXT, ', ')}]"
    return ("," * (max(map(len, indices)) > 1)).join(
        i.translate(str.maketrans(_LOW)) for i in indices
    )


def _low_latex(match: re.Match[str]) -> str:
    indices = match[1].split(_NEXT)
    return f"_{{{(',' * (max(map(len, indices)) > 1)).join(indices)}}}"


class Product(NamedTuple):
    """A number times powers of symbols."""

    size: float
    factors: tuple[tuple[Math, int], ...] = ()

    def times(self, *factors: Math, size: float = 1.0) -> "Product":
        return Product(self.size * size, (*self.factors, *((factor, 1) for factor in factors)))

    def unsigned(self) -> Math:
        size = abs(self.size)
        above, below = (
            [
                factor if power * side == 1 else _power(factor, power * side)
                for factor, power in self.factors
                if power * side > 0
            ]
            for side in (1, -1)
        )
        divisor = round(1 / size) if size else 0
        if _is_one(size * divisor) and (1 < divisor < 5 or len(number(size).text) > 6):
            if divisor == 2 and not self.factors:
                return Math("½", r"\frac{1}{2}")
            below.insert(0, number(divisor))
        elif not _is_one(size):
            above.insert(0, number(size))
        top = _juxtaposed(above) if above else number(1)
        if not below:
            return top
        bottom = _juxtaposed(below)
        text = bottom.bracketed().text if len(below) > 1 else bottom.text
        return Math(f"{top.text}/{text}", rf"\frac{{{top.latex}}}{{{bottom.latex}}}")


def _is_one(size: float) -> bool:
    return abs(size - 1) < PROPORTIONAL


def _power(base: Math, power: int) -> Math:
    return base.within("@" + "²³"[power - 2], f"{{@}}^{power}")


def _juxtaposed(factors: list[Math]) -> Math:
    # Names of several letters would run together.
    named = any(r"\mathrm" in f.latex and "(" not in f.text for f in factors)
    return joined(factors, "·" if named or r"\cdot" in factors[0].latex else "", r"\,")


Sum: TypeAlias = list[tuple[float, Math]]
"""Unsigned terms, each after a number that has its sign."""


def added(terms: Sum, gap: str = " ") -> Math:
    """A positive term comes first, if there is one."""
    parts, first = [], next((k for k, (sign, _) in enumerate(terms) if sign > 0), 0)
    for place, (sign, term) in enumerate(
        [*terms[first : first + 1], *terms[:first], *terms[first + 1 :]]
    ):
        pattern = ("−@" if sign < 0 else "@") if place == 0 else ("− @" if sign < 0 else "+ @")
        parts.append(term.within(pattern))
    return joined(parts, gap) if parts else number(0)


def polynomial(products: Sequence[Product]) -> Math:
    return added([(product.size, product.unsigned()) for product in products])
