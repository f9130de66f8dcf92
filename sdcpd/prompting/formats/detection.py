"""Finds out which format a chat template teaches."""

from collections.abc import Sequence
from dataclasses import replace

from sdcpd.prompting.formats import deepseek, json_calls, mistral, python_calls, xml_calls
from sdcpd.prompting.formats.base import DecodedCall, OutputFormat
from sdcpd.prompting.formats.gemma import GEMMA_4
from sdcpd.prompting.formats.harmony import HARMONY

FORMATS: tuple[OutputFormat, ...] = (
    HARMONY,
    GEMMA_4,
    xml_calls.QWEN_XML,
    xml_calls.QWEN_XML_WITH_PYTHON_WORDS,
    xml_calls.GLM,
    xml_calls.MINIMAX,
    python_calls.LFM,
    python_calls.LFM_WITH_SINGLE_QUOTES,
    deepseek.DEEPSEEK_V4,
    deepseek.DEEPSEEK_V3_2,
    deepseek.DEEPSEEK_V3_1,
    mistral.MISTRAL,
    mistral.MISTRAL_WITH_IDS,
    mistral.MISTRAL_LIST,
    mistral.MISTRAL_LIST_WITH_IDS,
    json_calls.HERMES,
    json_calls.NEMOTRON_JSON,
    # Last, since it has no marks and so could be found inside another format's.
    json_calls.LLAMA_3,
)
FORMATS_BY_SIGNS: tuple[OutputFormat, ...] = (
    deepseek.DEEPSEEK_R1,
    python_calls.LFM,
    json_calls.GRANITE_3,
    json_calls.HERMES,
)


def format_of_calls(rendered: str, calls: Sequence[DecodedCall]) -> OutputFormat | None:
    """Returns the format that writes `calls` just as a template has `rendered` them, if any."""
    for candidate in FORMATS:
        if len(calls) == 1:
            candidate = replace(candidate, between_calls=None)
        if fitted := candidate.fitted_to(rendered, calls):
            return fitted
    return None


def format_by_signs(source: str, shows_calls: bool) -> OutputFormat | None:
    """Finds the format of a template that cannot write past calls, by the signs in its source."""
    # One that shows calls in a way unknown to us may well use familiar words. DeepSeek R1's do show
    # them in R1's way, but drop or repeat the text beside them.
    candidates = (deepseek.DEEPSEEK_R1,) if shows_calls else FORMATS_BY_SIGNS
    found = (each for each in candidates if all(sign in source for sign in each.signs))
    return next(found, None)
