"""The multi-level cache: commit logs, leased objects and draft rows in shared memory."""
