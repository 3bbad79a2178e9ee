"""The demo's own data: one customer's orders and their refunds, in a SQLite file apart from the journal."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from handrail.errors import ToolError

_TABLES = """
CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY, item TEXT NOT NULL, cents INTEGER NOT NULL, charges INTEGER NOT NULL, delivery TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS refunds (
    id INTEGER PRIMARY KEY, order_id INTEGER NOT NULL, cents INTEGER NOT NULL, reference TEXT NOT NULL
);
INSERT OR IGNORE INTO orders VALUES
    (1001, 'desk lamp', 3900, 2, 'delivered on Monday'),
    (1002, 'headphones', 8900, 1, 'on the way, due on Friday'),
    (1003, 'coffee grinder', 5400, 1, 'being packed, leaves tomorrow');
"""
_ORDERS = """
SELECT id, item, cents, charges, (SELECT count(*) FROM refunds WHERE order_id = orders.id), delivery FROM orders
"""
# Nothing here stops a repeat: order 1001 was charged twice, so a refund that ran twice would be paid twice.
_REFUND = """
INSERT INTO refunds (order_id, cents, reference) SELECT id, cents, :reference FROM orders
WHERE id = :order AND charges > (SELECT count(*) FROM refunds WHERE order_id = :order)
"""


class Shop:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "shop.db"
        with closing(sqlite3.connect(self.path)) as db:
            db.executescript(_TABLES)

    def charges(self, only: int | None) -> list[dict[str, Any]]:
        return [
            {"order_id": order, "item": item, "price": _dollars(cents), "times_charged": paid, "times_refunded": back}
            for order, item, cents, paid, back, _ in self._orders(only)
        ]

    def deliveries(self, only: int | None) -> list[dict[str, Any]]:
        return [{"order_id": order, "item": item, "delivery": where} for order, item, *_, where in self._orders(only)]

    def refunds(self) -> list[tuple[int, str, str]]:
        """The order, the amount and the reference of each refund."""
        rows = self._rows("SELECT order_id, cents, reference FROM refunds ORDER BY id")
        return [(order, _dollars(cents), reference) for order, cents, reference in rows]

    def refund(self, order: int, reference: str) -> str:
        """Pays back one charge, and gives its receipt."""
        self._orders(order)
        self._rows(_REFUND, order=order, reference=reference)
        if receipt := self.receipt(reference):
            return receipt
        raise ToolError(f"Order {order} has already been refunded in full.")

    def receipt(self, reference: str) -> str | None:
        paid = (f"Refunded {amount} on order {order}." for order, amount, own in self.refunds() if own == reference)
        return next(paid, None)

    def _orders(self, only: int | None) -> list[Any]:
        """Every order, or only this one, which must exist."""
        orders = self._rows(_ORDERS)
        if chosen := [row for row in orders if only in (None, row[0])]:
            return chosen
        raise ToolError(f"There is no order {only}. The orders are {', '.join(str(row[0]) for row in orders)}.")

    def _rows(self, sql: str, **parameters: Any) -> list[Any]:
        with closing(sqlite3.connect(self.path, isolation_level=None)) as db:
            return db.execute(sql, parameters).fetchall()


def _dollars(cents: int) -> str:
    return f"${cents / 100:.2f}"
