"""GBNF, the notation for grammars that llama-server's clients send."""

from dataclasses import replace

from llguidance.gbnf_to_lark import any_to_lark

from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import GenerationRequest


def converted(request: GenerationRequest) -> GenerationRequest:
    """Returns the request with its GBNF, if it has any, turned into Lark. This can be slow."""
    if request.gbnf is None:
        return request
    try:
        lark = any_to_lark(request.gbnf)
    except Exception as error:  # the converter raises plain Exception, among others
        reason = str(error)[:300]
        raise ApiError(f"The grammar is not valid GBNF: {reason}", "grammar") from None
    return replace(request, grammar=lark, gbnf=None)
