"""SQLite files in the shape of an nsys export."""

import sqlite3
from contextlib import closing
from pathlib import Path

SCHEMA = """
    create table StringIds (id integer primary key, value text);
    create table META_DATA_EXPORT (name text, value text);
    insert into META_DATA_EXPORT values ('EXPORT_PRODUCT_VERSION', '2026.1.0');
    create table NVTX_EVENTS (start, end, eventType, text, textId, globalTid, domainId);
    create table CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId);
    create table CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, correlationId, globalPid, shortName);
    create table CUPTI_ACTIVITY_KIND_MEMCPY (start, end, deviceId, globalPid);
"""


def write_export(ranges=(), kernels=(), copies=(), domains=(), name="capture.sqlite"):
    """Ranges are (pid, name, start, end[, domain id]), kernels (pid, name, launch, start, end), copies
    (pid, start, end) and domains (pid, id, name). Ranges are on one thread, and launches on another."""
    Path(name).unlink(missing_ok=True)
    with closing(sqlite3.connect(name)) as database, database:
        database.executescript("pragma synchronous = off;" + SCHEMA)

        def insert(table, *values):
            return database.execute(f"insert into {table} values ({', '.join('?' * len(values))})", values).lastrowid

        for pid, number, text in domains:
            insert("NVTX_EVENTS", 0, None, 75, text, None, pid << 24 | 1, number)
        for order, (pid, text, start, end, *domain) in enumerate(ranges):
            naming = (text, None) if order % 2 else (None, insert("StringIds", None, text))
            insert("NVTX_EVENTS", start, end, 59 + order % 2, *naming, pid << 24 | 1, *(domain or [0]))
        ids, launched = {}, {}
        for pid, text, launch, start, end in kernels:
            ids[text] = ids.get(text) or insert("StringIds", None, text)
            launched[pid] = correlation = launched.get(pid, 0) + 1
            if launch is not None:
                insert("CUPTI_ACTIVITY_KIND_RUNTIME", launch, launch + 1, pid << 24 | 2, correlation)
            insert("CUPTI_ACTIVITY_KIND_KERNEL", start, end, 0, correlation, pid << 24, ids[text])
        for pid, start, end in copies:
            insert("CUPTI_ACTIVITY_KIND_MEMCPY", start, end, 0, pid << 24)
    return Path(name)


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript("pragma synchronous = off;" + script)
    return path
