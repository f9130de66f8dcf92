"""Names of cache objects: `mlc://local/<scope>/<name>`.

A reference never says where to connect. It is always resolved against the configured store.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sdcpd.protocol.messages import Contract
from sdcpd.protocol.problems import Code, Problem, to_base64url

PREFIX = "mlc://local/"
_KEY = re.compile(r"([\w-]{22})/([\w-][\w.-]{0,199})", re.ASCII)


@dataclass(frozen=True)
class Reference:
    scope: str
    name: str

    @staticmethod
    def within(scope: bytes, name: str) -> "Reference":
        return Reference(to_base64url(scope), name)

    @staticmethod
    def from_key(key: str) -> "Reference":
        if match := _KEY.fullmatch(key):
            return Reference(*match.groups())
        raise Problem(Code.UNUSABLE, f"a cache reference must be {PREFIX}<scope>/<name>")

    @staticmethod
    def from_path(segments: Sequence[str]) -> "Reference":
        return Reference.from_key("/".join(segments))

    @staticmethod
    def parse(uri: str, scope: bytes) -> "Reference":
        """Refuses a reference into another store or another scope."""
        reference = Reference.from_key(uri.removeprefix(PREFIX) if uri.startswith(PREFIX) else "")
        if reference.scope != to_base64url(scope):
            raise Problem(Code.UNUSABLE, "a cache reference lies outside the session's scope")
        return reference

    @property
    def key(self) -> str:
        return f"{self.scope}/{self.name}"

    def __str__(self) -> str:
        return PREFIX + self.key


def scope_of(session: bytes, contract: Contract) -> bytes:
    """Returns the contract's scope, or else the session's id, with which it shares nothing."""
    return contract.scope or session


def rows_prefix(session: bytes) -> str:
    """Returns the prefix that the names of a session's draft rows must have."""
    return f"rows.{to_base64url(session)}."
