"""Whole-tile helpers. Sizes are rounded up to whole lanes, for which every tile has room."""

from attngrad.cpu.compiler import compiled
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.product import pair_lanes, pair_neighbours
from attngrad.cpu.ir.tile import Tile, part, transpose_square


@compiled
def clear(tile: Tile, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            tile[row, column] = 0


@compiled
def transpose(target: Tile, source: Tile, rows: int, columns: int) -> None:
    """`rows` and `columns` are the source's."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            transpose_square(part(target, column, row), part(source, row, column))


@compiled
def pair_columns(spare: Tile, tile: Tile, rows: int, columns: int, paired: int) -> Tile:
    """The tile as a factor of a product that sums along its columns: itself, or bfloat16 pairs in `spare`."""
    if not paired:
        return tile
    for row in range(rows):
        for column in range(0, columns, 2 * LANES):
            spare[row, column >> 1] = pair_neighbours(tile[row, column], tile[row, column + LANES])
    return spare


@compiled
def pair_rows(tile: Tile, rows: int, columns: int, paired: int) -> None:
    """Make the tile, in place, a factor of a product that sums along its rows. Row r is then at r >> paired."""
    if paired:
        for row in range(0, rows, 2):
            for column in range(0, columns, LANES):
                tile[row >> 1, column] = pair_lanes(tile[row, column], tile[row + 1, column])
