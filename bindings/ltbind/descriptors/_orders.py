"""The geometry of cuBLASLt's memory orders, the tiled int8 ones included."""

from ltbind import lt
from ltbind._marshal.values import enumerator, integer

_TILE_COLUMNS = 32
_TILE_ROWS = {lt.Order.COL32: 1, lt.Order.COL4_4R2_8C: 8, lt.Order.COL32_2R_4R4: 32}


def leading_dimension(order: lt.Order | int, rows: int, cols: int) -> int:
    """The smallest leading dimension, in elements, of a `rows` by `cols` matrix in `order`."""
    return _lines(order, rows, cols)[0]


def element_count(order: lt.Order | int, rows: int, cols: int) -> int:
    """How many elements to allocate for that matrix, with the padding of its tiles."""
    length, count = _lines(order, rows, cols)
    return length * count


def _lines(order: lt.Order | int, rows: int, cols: int) -> tuple[int, int]:
    """The length and the number of the runs that a leading dimension separates."""
    order = lt.Order(enumerator(order, lt.Order, "order"))
    rows, cols = integer(rows, "uint64_t", "rows"), integer(cols, "uint64_t", "cols")
    if order is lt.Order.COL:
        return rows, cols
    if order is lt.Order.ROW:
        return cols, rows
    padded_rows = rows + -rows % _TILE_ROWS[order]
    return _TILE_COLUMNS * padded_rows, -(-cols // _TILE_COLUMNS)
