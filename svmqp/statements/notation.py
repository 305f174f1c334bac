"""Formulas as strings of Unicode math, which are set as text or as LaTeX once they are complete.

Control characters mark subscripts, and the parts that LaTeX writes in a way of its own. `words`
keeps such characters out of a user's text.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from typing import NamedTuple

from svmqp.problems.tolerances import PROPORTIONAL
from svmqp.tabular import printable

GREEK = {
    unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda"): letter
    for letter in "αβγδεζηθκλμνξπρστφχψω"
} | {"Gamma": "Γ", "Delta": "Δ", "Lambda": "Λ"}
_COMMANDS = {letter: rf"\{name} " for name, letter in GREEK.items()}
_LOW = dict(zip("0123456789ijlmprthvea+−", "₀₁₂₃₄₅₆₇₈₉ᵢⱼₗₘₚᵣₜₕᵥₑₐ₊₋", strict=True))
# In math mode, where LaTeX, MathJax and KaTeX agree on what an escape means.
_ESCAPES = (
    {char: "\\" + char for char in "_%&#${} "}
    | {"\\": r"\backslash{}", "^": r"\wedge{}", "~": r"\sim{}", "-": r"\text{-}"}
    | _COMMANDS
)
_SIGNS = str.maketrans(
    {"−": "-", "≤": r"\leq ", "≥": r"\geq ", "≠": r"\neq ", "∈": r"\in ", "…": r"\ldots "}
    | {
        "⟨": r"\langle ",
        "⟩": r"\rangle ",
        "‖": r"\|",
        "∂": r"\partial ",
        "′": "'",
        "Σ": r"\sum",
        "½": r"\frac{1}{2}",
    }
    | {"²": "^2", "³": "^3", "*": "^{*}", "ᵀ": r"^{\top}"}
    | _COMMANDS
)
HOLE, NEXT, _OPEN, _CLOSE, _PRIVATE_USE = "\x01", "\x02", "\x03", "\x04", 0xE000
"""An array's indices go in the HOLE, with NEXT between them."""
_SUBSCRIPT = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_EITHER = re.compile("\x05(.*?)\x06(.*?)\x07")


def either(text: str, latex: str) -> str:
    return f"\x05{text}\x06{latex}\x07"


SPACE, THIN = either(" ", r"\ "), either("", r"\,")


def as_text(math: str) -> str:
    def low(match: re.Match[str]) -> str:
        indices = match[1].replace(" ", "")
        if set(indices) - {*_LOW, NEXT}:
            return f"[{match[1].replace(NEXT, ', ')}]"
        return _run_together(indices).translate(str.maketrans(_LOW))

    math = _EITHER.sub(r"\1", math)
    while _OPEN in math:
        math = _SUBSCRIPT.sub(low, math)
    return math


def as_latex(math: str) -> str:
    parts = [*_EITHER.split(math), "", ""]
    pairs = zip(parts[::3], parts[2::3], strict=True)
    math = "".join(plain.translate(_SIGNS) + own for plain, own in pairs)
    while _OPEN in math:
        math = _SUBSCRIPT.sub(lambda match: f"_{{{_run_together(match[1])}}}", math)
    return math


def _run_together(indices: str) -> str:
    return indices.replace(NEXT, "," if max(map(len, indices.split(NEXT))) > 1 else "")


def sub(name: str, *indices: str) -> str:
    return f"{name}{_OPEN}{NEXT.join(indices)}{_CLOSE}" if indices else name


def stem(math: str) -> str:
    """What comes before the first subscript."""
    return math.partition(_OPEN)[0]


def bracketed(math: str) -> str:
    return either("(", r"\bigl(") + math + either(")", r"\bigr)")


def tupled(indices: Sequence[str]) -> str:
    return f"({', '.join(indices)})" if indices[1:] else "".join(indices)


def formula(template: str, argument: str = "") -> str:
    """One of a loss's printed forms."""
    math = re.sub(r"\^\((.*?)\)", lambda m: either(f"^{m[1]}", f"^{{{{{m[1]}}}}}"), template)
    math = re.sub("log|exp|pos|sign", lambda m: either(m[0], rf"\operatorname{{{{{m[0]}}}}}"), math)
    return math.replace("·", either("·", r"\,")).format(argument)


def grouped(math: str) -> str:
    return either("", "{") + math + either("", "}")


def replaced(math: str, letters: Mapping[str, str]) -> str:
    """With these in the place of some of those that `Symbols` has given out."""
    return math.translate(str.maketrans(dict(letters)))


def words(text: str) -> str:
    """Text, a user's included, that stays text."""
    text = printable(text)
    latex = (_ESCAPES.get(char, char if char.isascii() else rf"\text{{{char}}}") for char in text)
    return either(text, rf"\mathrm{{{''.join(latex)}}}")


def symbol(name: str) -> str:
    if name.endswith("_star"):
        return symbol(name.removesuffix("_star")) + "*"
    if (letter := GREEK.get(name.removesuffix("_"), name)) in _COMMANDS:
        return letter
    return name if re.fullmatch("[A-Za-z]", name) else words(name)


def number(value: float) -> str:
    digits, _, power = f"{value:.6g}".partition("e")
    math = digits.replace("-", "−").replace("inf", either("inf", r"\infty"))
    if power:
        math += either(f"e{power}".replace("-", "−"), rf"\cdot 10^{{{int(power)}}}")
    return math


class Symbols:
    """Gives out letters that are not in use. Each is one character until it is settled."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(map(symbol, taken))
        self._letters: dict[str, str] = {}
        self.legend: dict[str, str] = {}
        """The line that explains a letter."""

    def fresh(self, letters: str) -> str:
        spare = (grouped(letters[0] + either(str(k), f"_{{{k}}}")) for k in count(2))
        self._taken.add(found := next(s for s in chain(letters, spare) if s not in self._taken))
        self._letters[held := chr(_PRIVATE_USE + len(self._letters))] = found
        return held

    def settled(self, math: str) -> str:
        return replaced(math, self._letters)


class Product(NamedTuple):
    """A number times powers of symbols."""

    size: float
    factors: tuple[tuple[str, int], ...] = ()

    def times(self, *factors: str, size: float = 1.0) -> "Product":
        return Product(self.size * size, (*self.factors, *((f, 1) for f in factors if f)))

    def unsigned(self) -> str:
        size = abs(self.size)
        above = [raised(factor, power) for factor, power in self.factors if power > 0]
        below = [raised(factor, -power) for factor, power in self.factors if power < 0]
        divisor = round(1 / size) if size else 0
        if _is_one(size * divisor) and (1 < divisor < 5 or len(f"{size:.6g}") > 6):
            if divisor == 2 and not self.factors:
                return "½"
            below.insert(0, number(divisor))
        elif not _is_one(size):
            above.insert(0, number(size))
        top = _juxtaposed(above) or "1"
        if not below:
            return top
        left, right = "()" if len(below) > 1 else ("", "")
        top = either("", r"\frac{") + top + either(f"/{left}", "}{")
        return top + _juxtaposed(below) + either(right, "}")


def _is_one(size: float) -> bool:
    return abs(size - 1) < PROPORTIONAL


def raised(base: str, power: int) -> str:
    return base if power == 1 else grouped(base) + "²³"[power - 2]


def _juxtaposed(factors: list[str]) -> str:
    # Names of several letters would run together, and so would a power of ten.
    apart = any((r"\mathrm" in f or r"\cdot" in f) and "(" not in f for f in factors)
    return either("·" * apart, r"\,").join(factors)


def added(terms: Sequence[tuple[float, str]], gap: str = " ") -> str:
    """Unsigned terms, each after a number that has its sign. A positive one comes first."""
    if not terms:
        return "0"
    others = list(terms)
    sign, first = others.pop(next((k for k, (sign, _) in enumerate(terms) if sign > 0), 0))
    rest = (f"{'−' if sign < 0 else '+'} {term}" for sign, term in others)
    return gap.join([f"−{first}" if sign < 0 else first, *rest])


def polynomial(products: Iterable[Product]) -> str:
    return added([(product.size, product.unsigned()) for product in products])
