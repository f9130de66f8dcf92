"""Models as /api/tags, /api/show and /api/ps describe them."""

import time
from datetime import UTC, datetime

from sdcpd.api.backend import ModelCard, RunningModel
from sdcpd.api.dialects.ollama.bodies import LONGEST_KEEP_S
from sdcpd.models.details import Summary
from sdcpd.models.identity import ModelFile
from sdcpd.prompting.request import Json


def as_tag(card: ModelCard, name: str) -> Json:
    size = card.file.file_bytes + (card.projector.file_bytes if card.projector else 0)
    return _identity(name, card.file) | _in_brief(card) | {"size": size}


def as_shown(card: ModelCard) -> Json:
    details = card.details
    # Clients read the context from here, so it is the one that a request really gets.
    facts = {
        "general.parameter_count": details.summary.num_parameters,
        f"{details.summary.architecture}.context_length": card.context,
    }
    seeing = {"projector_info": card.projector.facts.metadata} if card.projector else {}
    return _in_brief(card) | {
        **seeing,
        "modelfile": f"FROM {card.name}\n",
        "parameters": f"num_ctx {card.context}",
        "template": details.chat_template,
        "system": card.system,
        "license": str(details.metadata.get("general.license", "")),
        "model_info": details.metadata | facts,
    }


def as_running(model: RunningModel) -> Json:
    return _identity(model.name, model.file) | {
        "details": _details(model.file.summary),
        "size": model.memory_bytes,
        "size_vram": model.gpu_bytes,
        "context_length": model.context,
        "expires_at": _date(time.time() + min(model.seconds_left, LONGEST_KEEP_S)),
    }


def _identity(name: str, file: ModelFile) -> Json:
    return {"name": name, "model": name, "digest": file.digest.hex()}


def _in_brief(card: ModelCard) -> Json:
    return {
        "modified_at": _date(card.file.stamps[0].modified_ns / 1e9),
        "details": _details(card.file.summary),
        "capabilities": _capabilities(card),
    }


def _details(summary: Summary) -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": summary.architecture,
        "families": [summary.architecture],
        "parameter_size": summary.parameter_size,
        "quantization_level": summary.quantisation,
    }


def _capabilities(card: ModelCard) -> list[str]:
    is_chat = card.file.kind == "chat"
    has = {
        "completion": is_chat,
        # A model without a format of its own calls tools in the generic one.
        "tools": is_chat,
        "insert": is_chat and card.details.can_infill,
        "thinking": is_chat and card.details.can_reason,
        "vision": card.projector is not None,
        "embedding": card.file.kind == "embedding",
    }
    return [capability for capability in has if has[capability]]


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
