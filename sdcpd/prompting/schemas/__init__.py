"""JSON schemas as clients write them, turned into rules that llguidance can enforce.

A schema is first normalised, which changes nothing that it permits. If llguidance still cannot
enforce it, a tool's schema is loosened, and a strict tool's or an answer's is refused.
"""

from sdcpd.prompting.schemas.enforcing import Arguments, answer_rule, arguments_of, member_types
from sdcpd.prompting.schemas.rules import any_order, json_rule, value_rules
from sdcpd.prompting.schemas.signatures import Signature, types_of

__all__ = [
    "Arguments",
    "Signature",
    "answer_rule",
    "any_order",
    "arguments_of",
    "json_rule",
    "member_types",
    "types_of",
    "value_rules",
]
