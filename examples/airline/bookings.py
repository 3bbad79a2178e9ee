"""The airline's own database. It knows nothing of Handrail."""

import sqlite3
from contextlib import closing

SCHEMA = """
CREATE TABLE IF NOT EXISTS flights (number TEXT PRIMARY KEY, route TEXT, departs TEXT, status TEXT);
CREATE TABLE IF NOT EXISTS bookings (
    code TEXT PRIMARY KEY, surname TEXT, flight TEXT, seat TEXT, cents INTEGER, UNIQUE (flight, seat)
);
CREATE TABLE IF NOT EXISTS refunds (booking TEXT PRIMARY KEY, cents INTEGER, request TEXT);
INSERT OR IGNORE INTO flights VALUES
    ('HR100', 'Lisbon to Oslo', '08:15', 'on time'),
    ('HR102', 'Lisbon to Oslo', '17:40', 'on time'),
    ('HR200', 'Lisbon to Rome', '09:30', 'cancelled');
INSERT OR IGNORE INTO bookings VALUES
    ('K7Q2LM', 'Silva', 'HR100', '14C', 18900),
    ('P4X9RT', 'Berg', 'HR200', '3A', 24000),
    ('D2M8WB', 'Costa', 'HR100', '12A', 18900);
"""


class Bookings:
    def __init__(self, path):
        self.path = path
        with closing(sqlite3.connect(path)) as db:
            db.executescript(SCHEMA)

    def query(self, sql, *values) -> list[dict]:
        # Sync tools run in threads, so each statement has a connection of its own.
        with closing(sqlite3.connect(self.path)) as db, db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(sql, values)]
