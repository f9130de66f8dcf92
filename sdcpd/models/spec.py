"""How users name a model: a GGUF file, `owner/repo[:QUANT]`, or `folder[:QUANT]`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sdcpd.errors import UserError

DEFAULT_QUANTISATION = "Q4_K_M"
_REPOSITORY = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_QUANTISATION = re.compile(r"\w[\w-]{0,31}", re.ASCII)


@dataclass(frozen=True)
class GgufFile:
    path: Path

    @property
    def name(self) -> str:
        return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", self.path.name)


@dataclass(frozen=True)
class Repository:
    id: str
    quantisation: str

    @property
    def name(self) -> str:
        return f"{self.id}:{self.quantisation}"


@dataclass(frozen=True)
class Folder:
    """A local copy of a safetensors repository."""

    path: Path
    quantisation: str

    @property
    def name(self) -> str:
        return f"{self.path.name}:{self.quantisation}"


Spec = GgufFile | Repository | Folder


def parse_spec(text: str) -> Spec:
    # os.path, because pathlib raises for a name that is too long or an unknown ~user.
    whole = Path(os.path.expanduser(text))
    if os.path.isfile(whole):
        return GgufFile(whole.absolute())
    if text.lower().endswith(".gguf"):
        raise UserError(f"The model file {whole} does not exist, or this user cannot reach it.")
    place, _, quantisation = text.rpartition(":")
    if not place or not _QUANTISATION.fullmatch(quantisation):
        place, quantisation = text, DEFAULT_QUANTISATION
    folder = Path(os.path.expanduser(place))
    if os.path.isfile(folder / "config.json"):
        return Folder(folder.resolve(), quantisation.upper())
    place = re.sub(r"^(https://)?(huggingface|hf)\.co/", "", place).rstrip("/")
    if _REPOSITORY.fullmatch(place):
        return Repository(place, quantisation.upper())
    raise UserError(
        f"{text!r} does not name a model. Give a GGUF file, owner/repo[:QUANT] on Hugging Face, "
        "or a folder that holds config.json and safetensors."
    )
