"""The pieces of a report that the terminal and the HTML page both show."""

from dataclasses import dataclass, field

from torchprobe.common.units import printable

MAX_CELL = 70


@dataclass
class Table:
    title: str
    headers: list[str]
    """A header that starts with ">" is that of a column of numbers."""
    rows: list[list[str]]
    footnotes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        kept = [at for at in range(len(self.headers)) if any(row[at] for row in self.rows)]
        self.is_number = [self.headers[at].startswith(">") for at in kept]
        self.headers = [self.headers[at].removeprefix(">") for at in kept]
        self.rows = [[printable(row[at], MAX_CELL) for at in kept] for row in self.rows]
        self.title, self.footnotes = printable(self.title), list(map(printable, self.footnotes))


def left_out(total: int, shown: int) -> list[str]:
    return [f"{total - shown:,} more are in --json."] if total > shown else []
