"""Formulas as strings of Unicode math, which are set as text or as LaTeX once they are complete.

Control characters mark subscripts (`sub`), and the parts that LaTeX writes in a way of its own
(`either`). Characters of Unicode's private use area stand for letters that `Symbols` has given
out. `words` keeps all such characters out of a user's text.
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
} | {"Gamma": "Γ", "Delta": "Δ", "Lambda": "Λ"}
_COMMANDS = {letter: rf"\{name} " for name, letter in GREEK.items()}
_SUBSCRIPTS = dict(zip("0123456789ijlmprthvea+−", "₀₁₂₃₄₅₆₇₈₉ᵢⱼₗₘₚᵣₜₕᵥₑₐ₊₋", strict=True))
# In math mode, where LaTeX, MathJax and KaTeX agree on what an escape means.
_ESCAPES = (
    {char: "\\" + char for char in "_%&#${} "}
    | {"\\": r"\backslash{}", "^": r"\wedge{}", "~": r"\sim{}", "-": r"\text{-}"}
    | _COMMANDS
)
_SIGNS = {
    "−": "-",
    "≤": r"\leq ",
    "≥": r"\geq ",
    "≠": r"\neq ",
    "∈": r"\in ",
    "…": r"\ldots ",
    "⟨": r"\langle ",
    "⟩": r"\rangle ",
    "‖": r"\|",
    "∂": r"\partial ",
    "′": "'",
    "Σ": r"\sum",
    "½": r"\frac{1}{2}",
    "²": "^2",
    "³": "^3",
    "*": "^{*}",
    "ᵀ": r"^{\top}",
}
_TO_LATEX = str.maketrans(_SIGNS | _COMMANDS)
_TO_SUBSCRIPTS = str.maketrans(_SUBSCRIPTS)

HOLE = "\x01"
"""Holds the place of an array's indices, until they are known."""
NEXT = "\x02"
"""Separates the indices of a subscript."""
_OPEN = "\x03"
_CLOSE = "\x04"
_INNERMOST_SUBSCRIPT = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_EITHER = re.compile("\x05(.*?)\x06(.*?)\x07")
_PRIVATE_USE = 0xE000

LARGEST_PLAIN_DIVISOR = 4
LONGEST_DECIMAL = 6
"""1/k is written as a fraction if k is that small, or if its decimal has more characters."""

Factors: TypeAlias = tuple[tuple[str, int], ...]
"""Symbols, each with its power."""


def either(text: str, latex: str) -> str:
    """Return a piece of a formula that is set in one way as text, and in another as LaTeX."""
    return f"\x05{text}\x06{latex}\x07"


SPACE = either(" ", r"\ ")
THIN = either("", r"\,")
DOT = either("·", r"\,")


def as_text(math: str) -> str:
    """Set a formula as text. A subscript that Unicode cannot lower goes in square brackets."""

    def lowered(match: re.Match[str]) -> str:
        indices = match[1].replace(" ", "")
        if set(indices) <= {*_SUBSCRIPTS, NEXT}:
            return _joined_indices(indices).translate(_TO_SUBSCRIPTS)
        return f"[{match[1].replace(NEXT, ', ')}]"

    math = _EITHER.sub(r"\1", math)
    while _OPEN in math:
        math = _INNERMOST_SUBSCRIPT.sub(lowered, math)
    return math


def as_latex(math: str) -> str:
    """Set a formula as LaTeX, for math mode."""
    pieces = []
    start = 0
    for match in _EITHER.finditer(math):
        pieces += [math[start : match.start()].translate(_TO_LATEX), match[2]]
        start = match.end()
    math = "".join(pieces) + math[start:].translate(_TO_LATEX)
    while _OPEN in math:
        math = _INNERMOST_SUBSCRIPT.sub(lambda match: f"_{{{_joined_indices(match[1])}}}", math)
    return math


def _joined_indices(subscript: str) -> str:
    """Run single letters together, as in ij, and put commas between longer indices."""
    indices = subscript.split(NEXT)
    separator = "," if any(len(index) > 1 for index in indices) else ""
    return separator.join(indices)


def sub(name: str, *indices: str) -> str:
    """Return the name with these subscripts."""
    return f"{name}{_OPEN}{NEXT.join(indices)}{_CLOSE}" if indices else name


def stem(math: str) -> str:
    """Return what comes before the first subscript."""
    return math.partition(_OPEN)[0]


def bracketed(math: str) -> str:
    return either("(", r"\bigl(") + math + either(")", r"\bigr)")


def tupled(indices: Sequence[str]) -> str:
    return f"({', '.join(indices)})" if len(indices) > 1 else "".join(indices)


def formula(template: str, argument: str = "") -> str:
    """Fill in one of a loss's printed forms, such as "log(1 + exp({}))" or "|{}|^(1.5)"."""

    # LaTeX's braces are doubled, since they pass through `format`.
    def exponent(match: re.Match[str]) -> str:
        return either(f"^{match[1]}", "^{{" + match[1] + "}}")

    def operator(match: re.Match[str]) -> str:
        return either(match[0], r"\operatorname{{" + match[0] + "}}")

    math = re.sub(r"\^\((.*?)\)", exponent, template)
    math = re.sub("log|exp|pos|sign", operator, math)
    return math.replace("·", DOT).format(argument)


def grouped(math: str) -> str:
    """Put LaTeX's braces round a formula, so that it can take a subscript or a power."""
    return either("", "{") + math + either("", "}")


def replaced(math: str, letters: Mapping[str, str]) -> str:
    """Replace letters that `Symbols` has given out, all at once."""
    return math.translate(str.maketrans(dict(letters)))


def words(text: str) -> str:
    """Return upright text, escaped so that a user's label cannot act as LaTeX."""
    text = printable(text)
    latex = (_ESCAPES.get(char, char if char.isascii() else rf"\text{{{char}}}") for char in text)
    return either(text, rf"\mathrm{{{''.join(latex)}}}")


def symbol(name: str) -> str:
    """Return the symbol for a name in the code: ν for nu, λ for lambda_, and C* for C_star."""
    if name.endswith("_star"):
        return symbol(name.removesuffix("_star")) + "*"
    letter = GREEK.get(name.removesuffix("_"), name)
    if letter in _COMMANDS:
        return letter
    return name if re.fullmatch("[A-Za-z]", name) else words(name)


def number(value: float) -> str:
    """Write a number to six digits."""
    digits, _, power = f"{value:.6g}".partition("e")
    math = digits.replace("-", "−").replace("inf", either("inf", r"\infty"))
    if power:
        math += either(f"e{power}".replace("-", "−"), rf"\cdot 10^{{{int(power)}}}")
    return math


class Symbols:
    """Gives out letters that are not in use.

    Until a formula is `settled`, each letter is a single private character. So an index can be
    renamed, or looked for, without touching a word in which the same letter occurs.
    """

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(map(symbol, taken))
        self._letters: dict[str, str] = {}
        self.legend: dict[str, str] = {}
        """The line that explains a letter."""

    def fresh(self, choices: str) -> str:
        """Take the first of the choices that is free or, failing that, a numbered one like α₂."""
        numbered = (grouped(choices[0] + either(str(k), f"_{{{k}}}")) for k in count(2))
        letter = next(choice for choice in chain(choices, numbered) if choice not in self._taken)
        self._taken.add(letter)
        placeholder = chr(_PRIVATE_USE + len(self._letters))
        self._letters[placeholder] = letter
        return placeholder

    def settled(self, math: str) -> str:
        """Return the formula with the real letters in it."""
        return replaced(math, self._letters)


class Monomial(NamedTuple):
    """A number times powers of symbols, such as 2C/n."""

    coefficient: float
    factors: Factors = ()

    def times(self, factor: str) -> "Monomial":
        """Return the product with a symbol. An empty one counts as 1."""
        if not factor:
            return self
        return Monomial(self.coefficient, (*self.factors, (factor, 1)))

    def unsigned(self) -> str:
        """Write the monomial without its sign, as a fraction if it has negative powers."""
        size = abs(self.coefficient)
        above = [raised(factor, power) for factor, power in self.factors if power > 0]
        below = [raised(factor, -power) for factor, power in self.factors if power < 0]
        divisor = _as_divisor(size)
        if divisor == 2 and not self.factors:
            return "½"
        if divisor is not None:
            below.insert(0, number(divisor))
        elif not _is_one(size):
            above.insert(0, number(size))

        numerator = _juxtaposed(above) or "1"
        if not below:
            return numerator
        opening, closing = ("/(", ")") if len(below) > 1 else ("/", "")
        denominator = either(opening, "}{") + _juxtaposed(below) + either(closing, "}")
        return either("", r"\frac{") + numerator + denominator


def _is_one(size: float) -> bool:
    return abs(size - 1) < PROPORTIONAL


def _as_divisor(size: float) -> int | None:
    """Return k, if the number is 1/k and reads better so: 1/4 and 1/3, but 0.1."""
    divisor = round(1 / size) if size else 0
    if not _is_one(size * divisor):
        return None
    if 1 < divisor <= LARGEST_PLAIN_DIVISOR or len(f"{size:.6g}") > LONGEST_DECIMAL:
        return divisor
    return None


def raised(base: str, power: int) -> str:
    return base if power == 1 else grouped(base) + {2: "²", 3: "³"}[power]


def _juxtaposed(factors: list[str]) -> str:
    # Names of several letters would run together, and so would a power of ten.
    needs_dots = any((r"\mathrm" in f or r"\cdot" in f) and "(" not in f for f in factors)
    return (DOT if needs_dots else THIN).join(factors)


def added(terms: Sequence[tuple[float, str]], gap: str = " ") -> str:
    """Write a sum of (sign, unsigned formula) pairs, with the first positive one in front."""
    if not terms:
        return "0"
    others = list(terms)
    first_positive = next((k for k, (sign, _) in enumerate(terms) if sign > 0), 0)
    sign, first = others.pop(first_positive)
    pieces = [f"−{first}" if sign < 0 else first]
    for sign, math in others:
        pieces.append(f"− {math}" if sign < 0 else f"+ {math}")
    return gap.join(pieces)


def polynomial(monomials: Iterable[Monomial]) -> str:
    return added([(monomial.coefficient, monomial.unsigned()) for monomial in monomials])
