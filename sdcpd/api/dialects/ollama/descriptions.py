"""Models as /api/tags, /api/show and /api/ps describe them."""

import json
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

import msgspec
from gguf import GGMLQuantizationType

from sdcpd.api.backend import ModelCard, RunningModel
from sdcpd.api.dialects.common.keep_alive import LONGEST_KEEP_S
from sdcpd.models.details import Summary
from sdcpd.models.modelfile import Parameter
from sdcpd.models.projector import ProjectorFacts
from sdcpd.prompting.request import Json

_TENSOR_TYPES = {kind.value: kind.name for kind in GGMLQuantizationType}
# Ollama's column of values begins after this many characters.
_NAME_WIDTH = 30


def as_tag(card: ModelCard, name: str) -> Json:
    return _identity(name, card.digest) | _in_brief(card) | {"size": card.num_bytes}


def as_shown(card: ModelCard, is_verbose: bool) -> Json:
    details, modelfile = card.details, card.modelfile
    # Clients read the context from here, so it is the one that a request really gets.
    facts = {
        "general.parameter_count": details.summary.num_parameters,
        f"{details.summary.architecture}.context_length": card.context,
    }
    parameters = _one_by_one(modelfile.parameters | {"num_ctx": card.context})
    tensors = [
        {"name": each.name, "type": _TENSOR_TYPES.get(each.kind, "unknown"), "shape": each.shape}
        for each in (details.tensors if is_verbose else ())
    ]
    if_any = {
        "projector_info": card.projector and _projector_info(card.projector),
        "messages": msgspec.to_builtins(modelfile.messages),
        "renderer": modelfile.renderer,
        "tensors": tensors,
    }
    return _in_brief(card) | {
        "modelfile": "".join(_modelfile_lines(card)),
        "parameters": "\n".join(
            f"{name:{_NAME_WIDTH}} {json.dumps(value, ensure_ascii=False)}"
            for name, value in parameters
        ),
        "template": modelfile.template or details.chat_template,
        "system": modelfile.system,
        "license": modelfile.license or str(details.metadata.get("general.license", "")),
        "model_info": details.metadata | facts,
        **{name: value for name, value in if_any.items() if value},
    }


def as_running(model: RunningModel) -> Json:
    return _identity(model.name, model.digest) | {
        "details": _details(model.summary),
        "size": model.memory_bytes,
        "size_vram": model.gpu_bytes,
        "context_length": model.context,
        "expires_at": _date(time.time() + min(model.seconds_left, LONGEST_KEEP_S)),
    }


def _projector_info(projector: ProjectorFacts) -> Json:
    # `ollama show` crashes without the count.
    return projector.metadata | {"general.parameter_count": projector.num_parameters}


def _modelfile_lines(card: ModelCard) -> Iterator[str]:
    """Writes a Modelfile from which `ollama create` makes the same model again."""
    modelfile = card.modelfile
    yield f"FROM {card.names_in_tags[0]}\n"
    texts = {"TEMPLATE": modelfile.template, "SYSTEM": modelfile.system}
    yield from (_command(command, text) for command, text in texts.items() if text)
    for name, value in _one_by_one(modelfile.parameters):
        is_text = isinstance(value, str)
        yield _command(f"PARAMETER {name}", str(value) if is_text else json.dumps(value), is_text)
    if modelfile.license:
        yield _command("LICENSE", modelfile.license)
    yield from (_command(f"MESSAGE {each.role}", each.content) for each in modelfile.messages)


def _command(command: str, value: str, is_text: bool = True) -> str:
    if re.search(r'"""\s', value):
        # The format has no escapes, so the rest of this text would be read as commands.
        return f"# {command} is left out, as it holds triple quotes. FROM brings it along.\n"
    quotes = ('"""' if '"' in value or "\n" in value else '"') if is_text else ""
    return f"{command} {quotes}{value}{quotes}\n"


def _one_by_one(parameters: Mapping[str, Parameter]) -> Iterator[tuple[str, Parameter]]:
    for name, value in sorted(parameters.items()):
        for each in value if isinstance(value, tuple) else (value,):
            # Go has one way to write 1 and 1.0, and reads no "40.0" where it wants an integer.
            yield name, int(each) if isinstance(each, float) and each.is_integer() else each


def _identity(name: str, digest: str) -> Json:
    return {"name": name, "model": name, "digest": digest}


def _in_brief(card: ModelCard) -> Json:
    summary = card.details.summary
    width = card.details.metadata.get(f"{summary.architecture}.embedding_length", 0)
    more = {
        "parent_model": card.parent,
        "families": [summary.architecture, *(["clip"] if card.projector else [])],
        "context_length": card.context,
        "embedding_length": width,
    }
    return {
        "modified_at": _date(card.modified_ns / 1e9),
        "details": _details(summary) | more,
        "capabilities": _capabilities(card),
    }


def _details(summary: Summary) -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": summary.architecture,
        "families": [summary.architecture],
        "parameter_size": _in_short(summary.num_parameters),
        "quantization_level": summary.quantisation,
    }


def _in_short(count: int) -> str:
    """Writes a number as Ollama does, as in 8.2B or 134.52M."""
    for letter, unit, decimals in (("B", 10**9, 1), ("M", 10**6, 2), ("K", 10**3, 0)):
        if count >= unit:
            return f"{count / unit:.{decimals if count % unit else 0}f}{letter}"
    return str(count)


def _capabilities(card: ModelCard) -> list[str]:
    is_chat = card.kind == "chat"
    has = {
        "completion": is_chat,
        # A model without a format of its own calls tools in the generic one.
        "tools": is_chat,
        "insert": is_chat and card.details.can_infill,
        "thinking": is_chat and card.details.can_reason,
        "vision": card.projector is not None,
        "embedding": card.kind == "embedding",
    }
    return [capability for capability in has if has[capability]]


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
