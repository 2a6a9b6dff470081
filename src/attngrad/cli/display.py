"""What the commands share in printing."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def console() -> Console:
    """Prints strings as they are: users' text is never read as markup. Piped output is not wrapped."""
    terminal = Console(markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 200
    return terminal


def table(*headings: str, left_aligned: int = 1) -> Table:
    """A table whose first columns are labels and whose others are figures."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, heading in enumerate(headings):
        result.add_column(heading, justify="left" if index < left_aligned else "right", overflow="fold")
    return result


def flag_name(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def print_json(figures: Any) -> None:
    print(json.dumps(figures, indent=2, allow_nan=False))
