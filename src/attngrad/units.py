"""Quantities as people read them."""


def format_bytes(count: float) -> str:
    for unit, size in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count:.0f} B"
