"""Formulas that are written as text and as LaTeX at once."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from svmqp.tabular import printable

GREEK = {
    unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda"): letter
    for letter in "αβγδεζηθκλμνξπρστχψω"
}
_SUBSCRIPTS = str.maketrans("0123456789ij", "₀₁₂₃₄₅₆₇₈₉ᵢⱼ")
# In math mode, where LaTeX, MathJax and KaTeX agree on what an escape means.
_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "_%&#${} "}
    | {"\\": r"\backslash{}", "^": r"\wedge{}", "~": r"\sim{}", "-": r"\text{-}"}
)


class Math(NamedTuple):
    text: str
    latex: str

    def within(self, text: str, latex: str | None = None) -> "Math":
        """Put in the place of the @ in each pattern."""
        return Math(text.replace("@", self.text), (latex or text).replace("@", self.latex))

    def sub(self, index: str) -> "Math":
        return self.within("@" + index.translate(_SUBSCRIPTS), f"@_{{{index}}}") if index else self

    def bracketed(self) -> "Math":
        return self.within("(@)", r"\left(@\right)")


def words(text: str) -> Math:
    """Text, a user's included, that stays text."""
    return Math(printable(text), rf"\mathrm{{{printable(text).translate(_ESCAPES)}}}")


def symbol(name: str) -> Math:
    if (letter := name.removesuffix("_")) in GREEK:
        return Math(GREEK[letter], rf"\{letter} ")
    return Math(name, name) if len(name) == 1 and name.isalpha() else words(name)


def number(value: float) -> Math:
    text = f"{value:.6g}"
    digits, _, power = text.partition("e")
    latex = rf"{digits}\cdot 10^{{{int(power)}}}" if power else text
    return Math(text.replace("-", "−"), latex.replace("inf", r"\infty"))


def joined(parts: Iterable[Math], text: str, latex: str | None = None) -> Math:
    parts = list(parts)
    return Math(text.join(p.text for p in parts), (latex or text).join(p.latex for p in parts))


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
        if divisor := next((k for k in (2, 3, 4) if abs(size * k - 1) < 1e-9), None):
            if divisor == 2 and not self.factors:
                return Math("½", r"\frac{1}{2}")
            below.insert(0, number(divisor))
        elif abs(size - 1) > 1e-9:
            above.insert(0, number(size))
        top = _juxtaposed(above) if above else number(1)
        if not below:
            return top
        bottom = _juxtaposed(below)
        text = bottom.bracketed().text if len(below) > 1 else bottom.text
        return Math(f"{top.text}/{text}", rf"\frac{{{top.latex}}}{{{bottom.latex}}}")


def _power(base: Math, power: int) -> Math:
    return base.within("@" + "²³"[power - 2], f"{{@}}^{power}")


def _juxtaposed(factors: list[Math]) -> Math:
    # Names of several letters would run together.
    named = any(r"\mathrm" in f.latex and "(" not in f.text for f in factors)
    return joined(factors, "·" if named or r"\cdot" in factors[0].latex else "", r"\,")


Sum: TypeAlias = list[tuple[float, Math]]
"""Unsigned terms, each after a number that has its sign."""


def added(terms: Sum) -> Math:
    parts = []
    for place, (sign, term) in enumerate(terms):
        pattern = ("−@" if sign < 0 else "@") if place == 0 else ("− @" if sign < 0 else "+ @")
        parts.append(term.within(pattern, pattern.replace("−", "-")))
    return joined(parts, " ") if parts else number(0)


def polynomial(products: Sequence[Product]) -> Math:
    return added([(product.size, product.unsigned()) for product in products])
