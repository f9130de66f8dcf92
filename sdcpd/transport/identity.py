"""The roles and addresses that say who is at the other end of a connection."""

from dataclasses import dataclass
from enum import StrEnum
from urllib.parse import urlsplit


class Role(StrEnum):
    ROUTER = "router"
    VERIFIER = "verifier"
    DRAFTER = "drafter"


@dataclass(frozen=True)
class Identity:
    role: Role
    uri: str


@dataclass(frozen=True)
class BaseUri:
    """An instance's address. `str()` gives the one spelling under which it is compared."""

    host: str
    port: int
    path: str = "/"

    @staticmethod
    def parse(text: str) -> "BaseUri":
        parts = urlsplit(text)
        extras = parts.query or parts.fragment or parts.username or not text.isascii()
        if parts.scheme != "https" or not parts.hostname or extras or " " in text:
            raise ValueError(f"{text!r} is not a base URI such as https://127.0.0.1:7001/")
        return BaseUri(parts.hostname, parts.port or 443, parts.path.rstrip("/") + "/")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"https://{self.authority}{self.path}"


def same_uri(first: str, second: str) -> bool:
    try:
        return first == second or BaseUri.parse(first) == BaseUri.parse(second)
    except ValueError:
        return False
