"""Clearing the copies of dropped rows that SQLite's `secure_delete` misses, without a VACUUM.

When SQLite evens out neighbouring pages, a row that moves may leave its bytes in the old page's
unused space. That page is near the row's own. So the rows around a dropped one are taken out,
which frees their pages and so zeroes them, and are then put back.
"""

import sqlite3
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

_PAGES_EACH_SIDE = 2  # SQLite evens out three pages at a time
_ROWS_AT_ONCE = 2000


def rewrite_around(db: sqlite3.Connection, dropped: Mapping[str, Iterable[int]]) -> None:
    """`dropped` has the rowids by table. It must run in the transaction that dropped them."""
    [(page,)] = db.execute("PRAGMA page_size")
    triggers = db.execute("SELECT name, sql FROM sqlite_master WHERE type = 'trigger'").fetchall()
    for name, _ in triggers:  # a row that is put back is no new one
        db.execute('DROP TRIGGER "{}"'.format(name.replace('"', '""')))
    for table, rowids in dropped.items():
        holes = deque(sorted(rowids))
        while holes:
            _rewrite_next(db, table, holes, page)
    for _, sql in triggers:
        db.execute(sql)


def _bytes_in_page(row: Any, page: int) -> int:
    """At least this, by the file format. A long row's overflow fills whole pages elsewhere."""
    size = len(row) + sum(len(x.encode()) for x in row if isinstance(x, str))
    size += 8 * sum(isinstance(x, float) and not x.is_integer() for x in row)
    least = page // 9
    kept = least + (size - least) % (page - 4) if size > page else size
    return 4 + kept if kept < page - 200 else least


def _rewrite_next(db: sqlite3.Connection, table: str, holes: deque[int], page: int) -> None:
    rows, margin = deque[Any](), _PAGES_EACH_SIDE * page
    select = f"SELECT rowid, * FROM {table} WHERE rowid"
    before = after = 0
    for row in (cursor := db.execute(f"{select} < ? ORDER BY rowid DESC", [holes[0]])):
        rows.appendleft(row)
        if (before := before + _bytes_in_page(row, page)) >= margin:
            break
    for row in cursor.execute(f"{select} >= ? ORDER BY rowid", [holes.popleft()]):
        while holes and holes[0] <= row[0] and len(rows) < _ROWS_AT_ONCE:
            holes.popleft()
            after = 0
        rows.append(row)
        if (after := after + _bytes_in_page(row, page)) >= margin:
            break
    else:
        holes.clear()
    names = ["rowid", *(column[0] for column in cursor.description[1:])]
    cursor.close()
    insert = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
    delete = f"DELETE FROM {table} WHERE rowid = ?"
    # Rows that each fill a page stand in at both ends meanwhile. They overwrite the pages that are
    # not freed, and keep the rows on the two sides apart, or those would leave copies far away.
    rowids = [0] * (before < margin) + [row[0] for row in rows]
    ends = sorted({*rowids[:2], *rowids[-2:]})
    for rowid, letter in zip(ends, "abcd", strict=False):
        db.execute(delete, [rowid])
        db.execute(insert, [rowid, letter * (page - 34 - 2 * len(names)), *letter * len(names[2:])])
    db.execute(f"DELETE FROM {table} WHERE rowid > ? AND rowid < ?", [ends[:2][-1], ends[-2:][0]])
    db.executemany(insert, [row for row in rows if row[0] not in ends])
    db.executemany(delete, [(rowid,) for rowid in ends])
    db.executemany(insert, [row for row in rows if row[0] in ends])
