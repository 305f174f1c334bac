"""Sets formulas as text and as LaTeX, both at once. A user's text enters only through `words`."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from svmqp.tabular import printable

GREEK = {
    unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda"): letter
    for letter in "αβγδεζηθικλμνξπρστφχψω"
} | {"Gamma": "Γ", "Delta": "Δ", "Theta": "Θ", "Lambda": "Λ", "Phi": "Φ", "Omega": "Ω"}
_COMMANDS = {letter: rf"\{name} " for name, letter in GREEK.items()} | {"ε": r"\varepsilon "}
_SIGNS = {
    "−": "-",
    "≤": r"\leq ",
    "≥": r"\geq ",
    "≠": r"\neq ",
    "∈": r"\in ",
    "∉": r"\notin ",
    "…": r"\ldots ",
    "⟨": r"\langle ",
    "⟩": r"\rangle ",
    "‖": r"\|",
    "∂": r"\partial ",
    "′": r"\prime ",
    "ᵀ": r"^{\top}",
}
_TO_LATEX = str.maketrans(_SIGNS | _COMMANDS)
# In math mode, where LaTeX, MathJax and KaTeX agree on what an escape means.
_ESCAPES = (
    {char: "\\" + char for char in "_%&#${} "}
    | {"\\": r"\backslash{}", "^": r"\wedge{}", "~": r"\sim{}", "-": r"\text{-}"}
    | _COMMANDS
)
_LOWERED = dict(zip("0123456789ijlmprthvuea+−,", "₀₁₂₃₄₅₆₇₈₉ᵢⱼₗₘₚᵣₜₕᵥᵤₑₐ₊₋,", strict=True))
_RAISED = dict(zip("0123456789+−()*′", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁽⁾*′", strict=True))


@dataclass(frozen=True)
class Math:
    """A piece of a formula. A plain string beside it is taken for `signs`."""

    text: str = ""
    latex: str = ""

    def __add__(self, other: "Math | str") -> "Math":
        other = signs(other) if isinstance(other, str) else other
        return Math(self.text + other.text, self.latex + other.latex)

    def __radd__(self, other: str) -> "Math":
        return signs(other) + self

    def __bool__(self) -> bool:
        return bool(self.text or self.latex)

    def join(self, parts: Iterable["Math"]) -> "Math":
        parts = list(parts)
        text = self.text.join(part.text for part in parts)
        return Math(text, self.latex.join(part.latex for part in parts))


def signs(text: str) -> Math:
    """Letters and signs of svmqp's own."""
    return Math(text, text.translate(_TO_LATEX))


NOTHING = Math()
GAP = Math(" ", r"\,")
SPACE = Math(" ", r"\ ")
COMMA = signs(", ")
SUM = Math("Σ", r"\sum")
MAXIMUM = Math("max", r"\max")
NEW_LINE = Math("\n", " \\\\\n" + r"& \quad {} ")


def words(text: str) -> Math:
    """Upright text, escaped so that a user's label cannot act as LaTeX."""
    text = printable(text)
    latex = (_ESCAPES.get(char, char if char.isascii() else rf"\text{{{char}}}") for char in text)
    return Math(text, rf"\mathrm{{{''.join(latex)}}}")


def prose(text: str) -> Math:
    """A phrase of svmqp's own."""
    return Math(text, rf"\text{{{text}}}")


def operator_name(name: str) -> Math:
    return Math(name, rf"\operatorname{{{name}}}")


def subscripted(base: Math, indices: Sequence[Math]) -> Math:
    """Single letters run together. As text, a subscript that Unicode lacks goes in brackets."""
    if not indices:
        return base
    are_letters = all(len(index.text) == 1 and index.text.isalpha() for index in indices)
    joined = signs("" if are_letters else ",").join(indices)
    compact = joined.text.replace(" ", "")
    if set(compact) <= set(_LOWERED):
        text = "".join(_LOWERED[char] for char in compact)
    else:
        text = f"[{COMMA.join(indices).text}]"
    return base + Math(text, f"_{{{joined.latex}}}")


def raised(base: Math, exponent: Math) -> Math:
    if set(exponent.text) <= set(_RAISED):
        text = "".join(_RAISED[char] for char in exponent.text)
    else:
        text = f"^({exponent.text})"
    has_superscript = "^" in base.latex and not base.latex.endswith((")", "|"))
    latex = f"{{{base.latex}}}" if has_superscript else base.latex
    return Math(base.text + text, f"{latex}^{{{exponent.latex}}}")


def enclosed(inner: Math, opening: str = "(", closing: str = ")") -> Math:
    """In delimiters, which LaTeX makes as large as what they hold."""
    size = ""
    if r"\sum" in inner.latex or r"\frac" in inner.latex:
        size = r"\Big"
    elif "(" in inner.latex:
        size = r"\big"
    left, right = (signs(delimiter).latex for delimiter in (opening, closing))
    if size:
        left = f"{size}l{left}"
        right = f"{size}r{right}"
    return Math(opening, left) + inner + Math(closing, right)


def root(inner: Math, is_compound: bool) -> Math:
    text = f"({inner.text})" if is_compound else inner.text
    return Math(f"√{text}", rf"\sqrt{{{inner.latex}}}")


class Factor(NamedTuple):
    """A factor of a product, as it is set beside others and as it is set alone."""

    beside: Math
    alone: Math
    is_wide: bool = False
    """Whether it needs a gap before it."""

    @classmethod
    def plain(cls, math: Math, is_wide: bool = False) -> "Factor":
        return cls(math, math, is_wide)

    @classmethod
    def compound(cls, math: Math) -> "Factor":
        return cls(enclosed(math), math)


def product(factors: Sequence[Factor]) -> Math:
    math = NOTHING
    for factor in factors:
        after_word = bool(math) and math.text[-2:].isascii() and math.text[-2:].isalpha()
        if math and (factor.is_wide or (after_word and r"\mathrm" in math.latex)):
            math += GAP
        math += factor.beside
    return math or signs("1")


def fraction(above: Sequence[Factor], below: Sequence[Factor]) -> Math:
    if not below:
        return product(above)
    top, bottom = (part[0].alone if len(part) == 1 else product(part) for part in (above, below))
    divisor = product(below).text
    text = f"{product(above).text}/{f'({divisor})' if len(below) > 1 else divisor}"
    return Math("½" if text == "1/2" else text, rf"\frac{{{top.latex}}}{{{bottom.latex}}}")


def ranging(sign: Math, indices: Sequence[Math], conditions: Sequence[Math]) -> Math:
    """The sign of a sum or a maximum, with what it runs over."""
    if not conditions:
        text = subscripted(sign, indices).text
        return Math(text, f"{sign.latex}_{{{signs(',').join(indices).latex}}}")
    ranges = COMMA.join(indices) + Math(": ", r"\,:\,") + COMMA.join(conditions)
    if len(conditions) == 1 and " ∈ " in conditions[0].text:
        members = conditions[0].text.partition(" ∈ ")[0].strip("()")
        ranges = conditions[0] if members == COMMA.join(indices).text else ranges
    return Math(f"{sign.text}[{ranges.text}]", f"{sign.latex}_{{{ranges.latex}}}")


def decimal(value: float) -> Math:
    """A number to six digits."""
    digits, _, power = f"{value:.6g}".partition("e")
    math = signs(digits.replace("-", "−"))
    if power:
        math += Math(f"e{power}".replace("-", "−"), rf"\cdot 10^{{{int(power)}}}")
    return math
