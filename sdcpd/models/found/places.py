"""Where Ollama, LM Studio, Hugging Face's libraries and llama.cpp keep their models."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from sdcpd.models.found.found_model import Keeper
from sdcpd.text_files import read_text_file

# In `model_folders`, this stands for all the usual places.
AUTO = "auto"
# The home of the user whom Ollama's installer makes for its service on Linux.
OLLAMA_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
# All on which the usual places depend.
VARIABLES = (
    *("HOME", "XDG_CACHE_HOME", "OLLAMA_MODELS", "LLAMA_CACHE"),
    *("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"),
)
MAX_SETTINGS_BYTES = 1 << 20


@dataclass(frozen=True)
class Place:
    folder: Path
    # Whose its loose GGUF files are. A store or a cache is told by its content.
    keeper: Keeper = "folder"
    # Whether the settings name it, so that its absence is worth a word.
    is_named: bool = False


def places_for(setting: Iterable[str], environment: Mapping[str, str] = os.environ) -> list[Place]:
    """Lists the folders that a value of `model_folders` stands for, each once."""
    places: dict[Path, Place] = {}
    for text in setting:
        named = [Place(_folder(text), is_named=True)]
        for place in usual_places(environment) if text == AUTO else named:
            places.setdefault(place.folder, place)
    return list(places.values())


def usual_places(environment: Mapping[str, str]) -> Iterator[Place]:
    """Yields them whether they exist or not.

    A program's default is among them even if a variable moves it, since that program may well have
    run without the variable.
    """

    def moved(variable: str, below: str = "") -> list[Path]:
        text = environment.get(variable, "").strip().strip("\"'")
        return [_folder(text) / below] if text else []

    home = _folder(environment.get("HOME") or "~")
    caches = [*moved("XDG_CACHE_HOME"), home / ".cache"]
    folders: dict[Keeper, list[Path]] = {
        "ollama": [*moved("OLLAMA_MODELS"), home / ".ollama/models", OLLAMA_SERVICE_STORE],
        "lm_studio": _lm_studios_folders(home),
        "hugging_face": [
            *moved("HF_HUB_CACHE"),
            *moved("HUGGINGFACE_HUB_CACHE"),
            *moved("HF_HOME", "hub"),
            *(cache / "huggingface/hub" for cache in caches),
        ],
        "llama_cpp": [
            *moved("LLAMA_CACHE"),
            *(cache / "llama.cpp" for cache in (*caches, home / "Library/Caches")),
        ],
    }
    return (Place(folder, keeper) for keeper, each in folders.items() for folder in each)


def _lm_studios_folders(home: Path) -> list[Path]:
    """Lists the folders in which LM Studio may keep models.

    A file in the user's home may say where its own home is, and its settings there may name a
    folder for downloads.
    """
    homes = [home / ".lmstudio", home / ".cache/lm-studio"]
    with contextlib.suppress(OSError, ValueError, RecursionError):
        text = _read(home / ".lmstudio-home-pointer").strip()
        homes[:0] = _if_absolute(json.loads(text) if text.startswith('"') else text)
    folders = []
    for each in homes:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            match json.loads(_read(each / "settings.json")):
                case {"downloadsFolder": str(text)}:
                    folders += _if_absolute(text)
        folders.append(each / "models")
    return folders


def _read(path: Path) -> str:
    return read_text_file(path, MAX_SETTINGS_BYTES) if os.path.isfile(path) else ""


def _if_absolute(text: str) -> list[Path]:
    return [_folder(text)] if text.startswith(("/", "~")) and text.isprintable() else []


def _folder(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()
