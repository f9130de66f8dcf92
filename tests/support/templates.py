"""Small chat templates of our own, each with the traits of one family's."""

HERMES = """
{%- if tools %}<|user|>Tools: {{ tools | tojson }}</s>{% endif %}
{%- for m in messages %}
  {%- if m.role == "tool" %}<|user|><tool_response>{{ m.content }}</tool_response></s>
  {%- else %}<|{{ m.role }}|>{{ m.content }}
    {%- for c in m.tool_calls or [] %}
      {{- '<tool_call>\\n{"name": "' + c.function.name + '", "arguments": ' }}
      {{- c.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
    {%- endfor %}</s>
  {%- endif %}
{%- endfor %}<|assistant|>
{%- if enable_thinking is defined %}
  {{- "<think>\\n" if enable_thinking else "<think></think>" }}
{%- endif %}"""

LLAMA_3 = """{{ bos_token }}
{%- if tools is defined %}<|user|>{{ tools | tojson(indent=1) }}</s>{% endif %}
{%- for m in messages %}
  {%- if "tool_calls" in m %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception("One call at a time") }}{% endif %}
    {%- set f = m.tool_calls[0].function %}
    {{- '<|assistant|>{"name": "' + f.name + '", "parameters": ' }}{{ f.arguments | tojson }}}</s>
  {%- else %}<|user|>{{ m.role }}: {{ m.content }}</s>
  {%- endif %}
{%- endfor %}<|assistant|>"""

_MISTRAL = """
{%- if tools %}[TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == "system" and not loop.first %}{{ raise_exception("Too late") }}{% endif %}
  {%- if m.tool_calls %}
    {%- for c in m.tool_calls if c.id | length != 9 %}{{ raise_exception("Bad id") }}{% endfor %}
    CALLS</s>
  {%- else %}[{{ m.role }}]{{ m.content }}
  {%- endif %}
{%- endfor %}"""
MISTRAL_LIST = _MISTRAL.replace(
    "CALLS", '{{- "[TOOL_CALLS]" }}{{ m.tool_calls | map(attribute="function") | list | tojson }}'
)
MISTRAL = _MISTRAL.replace(
    "CALLS",
    "{%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}",
)

GEMMA = """
{%- for m in messages %}
  {%- if m.role != loop.cycle("user", "assistant") %}{{ raise_exception("No turn") }}{% endif %}
  {{- "<|" + m.role + "|>" }}{% generation %}{{ m.content | trim }}{% endgeneration %}</s>
{%- endfor %}<|assistant|>"""

# Name -> arguments for write_gguf.
FAMILIES = {
    "hermes": {"template": HERMES, "added": ["<tool_call>", "</tool_call>", "<think>", "</think>"]},
    "hermes-as-text": {"template": HERMES},
    "llama3": {
        "template": LLAMA_3,
        "controls": ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    },
    "mistral-list": {"template": MISTRAL_LIST, "controls": ["[TOOL_CALLS]"]},
    "mistral": {"template": MISTRAL, "controls": ["[TOOL_CALLS]", "[ARGS]"]},
    "gemma": {"template": GEMMA},
}
