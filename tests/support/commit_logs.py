"""Reads a running daemon's commit logs from its disk, as file_format.py lays them out."""

import contextlib

import cbor2
import lmdb


class NextLog:
    """The commit log of the one session that starts after this object is made."""

    def __init__(self, daemon):
        self._folder = daemon.state / "commit-logs"
        with self._cursor() as cursor:
            self._earlier = set(cursor.iternext(values=False))

    @contextlib.contextmanager
    def _cursor(self):
        with lmdb.open(str(self._folder), readonly=True, max_dbs=3, lib_version=0) as environment:
            records = environment.open_db(b"records", create=False)
            with environment.begin(records) as transaction:
                yield transaction.cursor()

    def records(self):
        """All of them, even one that the product's own reader would skip as deposed."""
        with self._cursor() as cursor:
            return [cbor2.loads(data) for key, data in cursor if key not in self._earlier]


def num_committed(records):
    return sum(len(record.get("emitted", ())) for record in records)


def num_accepted_drafts(records):
    """Counts the proposals of which at least one token was accepted."""
    return sum(1 for record in records if record.get("x_verdict", {}).get("accepted"))


def num_accepted_from_model(records):
    """Counts the accepted tokens that a draft model gave, and not lookup or a grammar."""
    verdicts = [record["x_verdict"] for record in records if "x_verdict" in record]
    return sum(v.get("accepted", 0) - v.get("looked_up", 0).bit_count() for v in verdicts)
