"""Clearing the copies of dropped rows that SQLite's `secure_delete` misses, without a VACUUM.

When SQLite evens out neighbouring pages, a row that moves may leave its bytes in the old page's
unused space. That page is near the row's own. So the rows around a dropped one are taken out,
which frees their pages and so zeroes them, and are then put back. They come back the same, so this
goes through an imposter: a second name for the table's pages, without its triggers or its indexes,
where each row would dirty another page. No imposter is ever committed.
"""

import sqlite3
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

_PAGES_EACH_SIDE = 2  # SQLite evens out three pages at a time
_ROWS_AT_ONCE = 2000
_ADD_IMPOSTER = """INSERT INTO sqlite_master SELECT type, ?1 || '_bare', ?1 || '_bare', rootpage,
    printf('CREATE TABLE %s_bare (%s)', ?1, ?2) FROM sqlite_master WHERE name = ?1 AND rootpage"""


def rewrite_around(db: sqlite3.Connection, dropped: Mapping[str, Iterable[int]]) -> bool:
    """In the transaction that dropped these tables' rowids. False if imposters are forbidden."""
    [(page,)] = db.execute("PRAGMA page_size")
    columns = {x: db.execute(f"PRAGMA table_info({x})").fetchall() for x in dropped}
    declared = [(x, ", ".join(f"c{each[0]} {each[2]}" for each in columns[x])) for x in dropped]
    try:
        _edit_schema(db, _ADD_IMPOSTER, declared)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_ERROR:  # in "defensive" mode
            return False
        raise
    for table, rowids in dropped.items():
        holes = deque(sorted(rowids))
        while holes:
            _rewrite_next(db, table, [each[1] for each in columns[table]], holes, page)
    _edit_schema(db, "DELETE FROM sqlite_master WHERE name = ? || '_bare'", [(x,) for x in dropped])
    return True


def _edit_schema(db: sqlite3.Connection, sql: str, rows: Iterable[Any]) -> None:
    db.execute("PRAGMA writable_schema = ON")
    try:
        db.executemany(sql, rows)
    finally:
        db.execute("PRAGMA writable_schema = OFF")
    # Undoing a change makes SQLite read the schema again. `writable_schema = RESET` needs 3.35.
    for step in "SAVEPOINT s", "CREATE VIEW agentloop_s AS SELECT 1", "ROLLBACK TO s", "RELEASE s":
        db.execute(step)


def _bytes_in_page(row: Any, page: int) -> int:
    """At least this, by the file format. A long row's overflow fills whole pages elsewhere."""
    size = len(row)
    for x in row:
        if type(x) is str:
            size += len(x) if x.isascii() else len(x.encode())
        elif type(x) is float and not x.is_integer():
            size += 8
    least = page // 9
    kept = least + (size - least) % (page - 4) if size > page else size
    return 4 + kept if kept < page - 200 else least


def _rewrite_next(
    db: sqlite3.Connection, table: str, columns: list[str], holes: deque[int], page: int
) -> None:
    rows, margin = deque[Any](), _PAGES_EACH_SIDE * page
    quoted = ", ".join('"{}"'.format(name.replace('"', '""')) for name in columns)
    select = f"SELECT rowid, {quoted} FROM {table} WHERE rowid"  # it knows added columns' defaults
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
    cursor.close()
    table, names = f"{table}_bare", ["rowid", *(f"c{n}" for n in range(len(columns)))]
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
