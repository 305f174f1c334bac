"""Results that are a heading over a table."""

import html
from abc import ABC, abstractmethod
from typing import Any


def printable(text: str) -> str:
    """Users' text, with anything that a terminal would act on spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Tabular(ABC):
    """Prints as text, renders as HTML in a notebook, and converts to a DataFrame."""

    @abstractmethod
    def heading(self) -> list[str]:
        """The lines above the table."""

    @abstractmethod
    def records(self) -> list[dict[str, Any]]:
        """The table, row by row."""

    def format_cell(self, column: str, value: Any) -> str:
        if value is None:
            return ""
        return f"{value:.9g}" if isinstance(value, float) else printable(str(value))

    def _table(self, style: str) -> str:
        from tabulate import tabulate

        cells = [
            {printable(column): self.format_cell(column, value) for column, value in record.items()}
            for record in self.records()
        ]
        return str(tabulate(cells, headers="keys", tablefmt=style, disable_numparse=True))

    def __repr__(self) -> str:
        return "\n".join([*map(printable, self.heading()), self._table("simple")])

    def _repr_html_(self) -> str:
        return f"<p>{'<br>'.join(map(html.escape, self.heading()))}</p>{self._table('html')}"

    def to_frame(self) -> Any:
        import pandas

        return pandas.DataFrame(self.records())
