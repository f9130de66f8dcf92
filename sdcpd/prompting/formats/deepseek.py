"""DeepSeek's calls: JSON up to V3.1, and from V3.2 on a markup of its own, DSML."""

from dataclasses import replace

from sdcpd.prompting.formats.json_calls import JsonCalls
from sdcpd.prompting.formats.xml_calls import XmlCalls

# ruff: noqa: RUF001 (DeepSeek's tokens are spelled with full-width bars)

DEEPSEEK_V3_1 = JsonCalls(
    name="deepseek-v3.1",
    opener="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    before_arguments="<｜tool▁sep｜>",
    after_arguments="<｜tool▁call▁end｜>",
    between_calls="<｜tool▁call▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_R1 = replace(
    DEEPSEEK_V3_1,
    name="deepseek-r1",
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    before_arguments="\n```json\n",
    after_arguments="\n```<｜tool▁call▁end｜>",
    between_calls="\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    signs=("<｜tool▁sep｜>", "```json"),
)


def _dsml(block: str) -> XmlCalls:
    return XmlCalls(
        name="deepseek-dsml",
        opener=f"<｜DSML｜{block}>",
        before_name='\n<｜DSML｜invoke name="',
        before_first_key='">\n<｜DSML｜parameter name="',
        no_arguments='">\n</｜DSML｜invoke>',
        before_value='" string="true">',
        before_json_value='" string="false">',
        after_value="</｜DSML｜parameter>",
        before_next_key='\n<｜DSML｜parameter name="',
        after_last_value="\n</｜DSML｜invoke>",
        between_calls='\n<｜DSML｜invoke name="',
        closer=f"\n</｜DSML｜{block}>",
    )


DEEPSEEK_V3_2 = _dsml("function_calls")
DEEPSEEK_V4 = _dsml("tool_calls")
