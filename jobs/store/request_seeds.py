"""The seeds of `--reproducible`, which depend neither on the job nor on a row's place in it."""

import sqlite3
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from jobs.store.request_key import request_key
from jobs.validation.costs import MAX_CHOICES
from jobs.validation.rows import Row, first_seed

_COUNT = "INSERT INTO seen VALUES (?, ?, 0) ON CONFLICT DO UPDATE SET nth = nth + 1 RETURNING nth"


class RequestSeeds:
    """For the rows of one job, in their order."""

    def __init__(self, job_seed: int) -> None:
        self._first_seed = first_seed(job_seed)
        self._db = sqlite3.connect("")  # a temporary file, so memory does not grow with the job
        self._db.execute("CREATE TABLE seen (key, cap, nth, PRIMARY KEY (key, cap)) WITHOUT ROWID")

    def close(self) -> None:
        self._db.close()

    def reseed(self, row: Row) -> None:
        """Replaces a seed from the job's by one from the request and its number among its like."""
        derived = self._first_seed + row.number * MAX_CHOICES
        if row.payload is None or row.payload.requests[0].sampling.seed != derived:
            return
        key = request_key(row.payload, seed_is_derived=True)
        # Rows with other caps are counted apart, or their order would decide their seeds.
        cap = str(row.payload.requests[0].sampling.max_tokens)
        [(nth,)] = self._db.execute(_COUNT, (key, cap))
        first = int.from_bytes(blake2b(b"%d" % nth, key=key, digest_size=8).digest()) >> 2
        requests = [
            replace(request, sampling=replace(request.sampling, seed=seed))
            for seed, request in enumerate(row.payload.requests, first)
        ]
        row.payload = replace(row.payload, requests=requests)
        row.packed = msgspec.msgpack.encode(row.payload)
