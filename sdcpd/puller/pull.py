"""Brings a model into the store, from the hub or from a folder of safetensors."""

import shutil
import sys
from functools import partial
from pathlib import Path

from sdcpd.errors import UserError
from sdcpd.models.checkpoint_files import SETTINGS_FILES, files_to_convert, weight_files
from sdcpd.models.drafters import GENERAL_DRAFTER, is_general_drafter
from sdcpd.models.gguf_names import choose_gguf
from sdcpd.models.identity import ModelFile
from sdcpd.models.spec import Folder, Repository, Spec, parse_spec
from sdcpd.models.store import ModelStore, check_space
from sdcpd.puller.conversion.convert import Converter, space_needed


def pull(store: ModelStore, spec: Spec, with_drafter: bool = False) -> ModelFile:
    """Stores the model unless it is here already, and identifies it. Raises UserError.

    With `with_drafter`, a chat model from the hub brings the general drafter with it. A model that
    is here already needs no network, and so brings none.
    """
    if store.find(spec):
        return store.identify(spec)
    if isinstance(spec, Repository):
        store.fill(spec, partial(_fetch, spec))
    elif isinstance(spec, Folder):
        store.fill(spec, lambda downloads, output: _convert(spec, output))
    model = store.identify(spec)
    if with_drafter and isinstance(spec, Repository) and model.kind == "chat":
        try:
            if not any(map(is_general_drafter, store.stored())):
                pull(store, parse_spec(GENERAL_DRAFTER))
        except UserError as error:
            print(f"{model.name} is pulled, but not the general drafter: {error}", file=sys.stderr)
    return model


def _convert(spec: Folder, output: Path) -> None:
    converter = Converter(spec.path, spec.quantisation)
    weight_bytes = sum(path.stat().st_size for path in files_to_convert(spec.path))
    check_space(output, space_needed(weight_bytes, spec.quantisation))
    converter.convert(output / f"{spec.path.name}-{spec.quantisation}.gguf")


def _fetch(spec: Repository, downloads: Path, output: Path) -> None:
    # Imported late: it is slow to load, and converting a folder never needs it.
    from sdcpd.puller.hub import HubRepository

    print(f"Pulling {spec.name}", file=sys.stderr, flush=True)
    hub = HubRepository(spec.id)
    # huggingface_hub keeps partial files here when it is killed, and never uses them again.
    shutil.rmtree(downloads / ".cache", ignore_errors=True)

    def bytes_to_fetch(names: list[str]) -> int:
        return sum(hub.bytes_to_fetch(name, downloads) for name in names)

    if parts := choose_gguf(spec.id, hub.files, spec.quantisation):
        check_space(output, bytes_to_fetch(parts))
        for path in [hub.download(name, downloads) for name in parts]:
            path.rename(output / path.name)
        return
    weights = weight_files(hub.files)
    if not weights:
        raise UserError(f"{spec.id} has neither GGUF files nor model*.safetensors; choose another.")
    for name in SETTINGS_FILES:
        if name in hub.files:
            hub.download(name, (downloads / name).parent)
    try:
        converter = Converter(downloads, spec.quantisation)
    except UserError:
        shutil.rmtree(downloads, ignore_errors=True)  # no later pull could go on from these
        raise
    converted_bytes = space_needed(sum(map(hub.size_of, weights)), spec.quantisation)
    check_space(output, bytes_to_fetch(weights) + converted_bytes)
    for name in weights:
        hub.download(name, downloads)
    converter.convert(output / f"{spec.id.split('/')[1]}-{spec.quantisation}.gguf")
