"""Tools that an API defines and its client runs.

A request gives only their type, since the API's own models know them by heart. Ours need the
description and the schema that are written out here.
"""

from sdcpd.prompting.request import Json, Tool

_TEXT = {"type": "string"}
_NUMBER = {"type": "integer"}
_WORDS = {"type": "array", "items": _TEXT, "minItems": 1}


def _tool(name: str, description: str, required: Json, **optional: Json) -> Tool:
    parameters = {"type": "object", "properties": required | optional, "required": list(required)}
    return Tool(name, description, parameters)


# By their types in the Responses API, which are also their names.
OPENAI = {
    "local_shell": _tool(
        "local_shell",
        "Runs a program, given with its arguments as a list, and returns what it prints.",
        {"command": _WORDS},
        working_directory=_TEXT,
        timeout_ms=_NUMBER,
    ),
    "shell": _tool(
        "shell",
        "Runs shell commands in turn, and returns what they print.",
        {"commands": _WORDS},
        timeout_ms=_NUMBER,
    ),
    "apply_patch": _tool(
        "apply_patch",
        "Creates, changes or deletes one file. For a new file, begin every line of `diff` with +. "
        "For a change, begin each hunk with a line of @@, and each of its lines with a space to "
        "keep it, - to remove it or + to add it. For a deletion, leave `diff` empty.",
        {
            "type": {"enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": _TEXT,
        },
    ),
}

_BASH = _tool(
    "bash",
    "Runs a command in a lasting bash session, and returns what it prints.",
    {"command": _TEXT},
)
_TEXT_EDITOR = _tool(
    "text_editor",
    "Views or edits a file. `view` shows a folder or a file, or its lines in `view_range`. "
    "`create` writes `file_text`. `str_replace` puts `new_str` in place of `old_str`, which must "
    "occur once. `insert` adds `insert_text` after line `insert_line`.",
    {"command": {"enum": ["view", "create", "str_replace", "insert"]}, "path": _TEXT},
    view_range={"type": "array", "items": _NUMBER, "minItems": 2, "maxItems": 2},
    file_text=_TEXT,
    old_str=_TEXT,
    new_str=_TEXT,
    insert_line=_NUMBER,
    insert_text=_TEXT,
)
# By their types in the Messages API, without the date at the end. The request names them.
ANTHROPIC = {"bash": _BASH, "text_editor": _TEXT_EDITOR}
