import json
from pathlib import Path

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "vectors.json").read_text())


def with_bytes(contract):
    """A contract of the vectors, its hexadecimal strings turned into bytes."""

    def convert(value):
        if isinstance(value, list):
            return [convert(item) for item in value]
        return bytes.fromhex(value) if isinstance(value, str) else value

    return {name: convert(value) for name, value in contract.items()}
