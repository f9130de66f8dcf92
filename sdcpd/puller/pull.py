"""Brings a model into the store, from the hub or from a folder of safetensors."""

import sys
from functools import partial
from pathlib import Path

from sdcpd.errors import UserError
from sdcpd.models.checkpoint_files import files_to_convert
from sdcpd.models.drafters import (
    GENERAL_DRAFTER,
    GENERAL_DRAFTER_BYTES,
    could_pay,
    is_general_drafter,
)
from sdcpd.models.identity import MTP_ARCHITECTURES, ModelFile
from sdcpd.models.mtp import misfit
from sdcpd.models.spec import Folder, Repository, Spec, parse_spec
from sdcpd.models.store import ModelStore, Stored
from sdcpd.models.store.filling import check_space
from sdcpd.puller.conversion.convert import Converter, space_needed


def pull(
    store: ModelStore, spec: Spec, with_drafter: bool = False, spelling: str | None = None
) -> ModelFile:
    """Stores the model, and identifies it. Raises UserError.

    `spelling` is the name that the user gave, if the pull was asked for in so many words. Only
    then is the hub asked whether a stored model has changed. With `with_drafter`, a new chat model
    from the hub brings the general drafter with it, unless it sees and is too small to gain by it.
    If its repository has its MTP head in a file of its own, it brings that instead.
    """
    if isinstance(spec, Repository):
        store.recover(spec)
    else:
        spec = store.settled(spec)
    is_new = store.find(spec) is None
    if isinstance(spec, Folder) and not _is_whole(store.stored_as(spec)):
        store.fill(spec, partial(_convert, spec), _is_whole)
    if not isinstance(spec, Repository):
        return store.identify(spec)
    if is_new or spelling:
        # Imported late: it is slow to load, and converting a folder never needs it.
        from sdcpd.puller import from_hub

        (from_hub.fetch if is_new else from_hub.update)(store, store.settled(spec))
    if spelling:
        try:
            # A link is no name that a client would look for.
            is_name = spelling.partition(":")[0] == spec.prefix + spec.id
            store.note_spelling(spec, spelling if is_name else "")
        except UserError as error:  # A store that cannot be written still holds the model.
            print(error, file=sys.stderr)
    model = store.identify(spec)
    if model.is_head:
        return model
    if with_drafter and (is_new or spelling) and _pull_mtp_head(store, spec, model):
        return model
    stored = store.stored_as(spec)
    is_in_vain = stored and stored.projector and not could_pay(GENERAL_DRAFTER_BYTES, model)
    if with_drafter and is_new and model.kind == "chat" and not is_in_vain:
        try:
            if not any(map(is_general_drafter, store.stored())):
                pull(store, parse_spec(GENERAL_DRAFTER))
        except UserError as error:
            print(f"{model.name} is pulled, but not the general drafter: {error}", file=sys.stderr)
    return model


def _pull_mtp_head(store: ModelStore, spec: Repository, model: ModelFile) -> bool:
    """Stores or updates a model's separate MTP head. Returns whether it then has one that fits.

    The head is stored under a name of its own, so all of the model's quantisations share it.
    """
    if model.mtp_head or model.summary.architecture not in MTP_ARCHITECTURES:
        return False
    from sdcpd.puller import from_hub

    try:
        if (head_spec := from_hub.mtp_head_for(spec, Path(model.path).name)) is None:
            return False
        (from_hub.update if store.find(head_spec) else from_hub.fetch)(store, head_spec)
        head = store.identify(head_spec)
        problem = misfit(head, model) if head.is_head else f"{head.name} is a whole model."
    except UserError as error:
        problem = str(error)
    if problem:
        print(f"{model.name} is pulled, but not its MTP head: {problem}", file=sys.stderr)
    return not problem


def _is_whole(stored: Stored | None) -> bool:
    return stored is not None and not stored.has_lost_projector


def _convert(spec: Folder, downloads: Path, output: Path) -> dict[str, str]:
    converter = Converter(spec.path, spec.quantisation)
    weight_bytes = sum(path.stat().st_size for path in files_to_convert(spec.path))
    check_space(output, space_needed(weight_bytes, spec.quantisation))
    converter.convert(output / f"{spec.path.name}-{spec.quantisation}.gguf")
    return {}
