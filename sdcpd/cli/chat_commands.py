"""A chat at the keyboard, and its commands such as /model and /set."""

import contextlib
import difflib
import math
import shlex
import typing
from collections.abc import Callable
from typing import Annotated, Any

import click
import msgspec
from msgspec import Meta

from sdcpd.api.dialects.common.fields import CommonFields, StopStrings
from sdcpd.api_client import Json
from sdcpd.cli.conversation import Conversation
from sdcpd.cli.keyboard import QUOTES, Command, typed
from sdcpd.cli.terminal_text import as_facts, printable, remark
from sdcpd.errors import UserError

# In place of a value, this word leaves the choice to the model again.
DEFAULT = "default"
_ENDINGS = ("/bye", "/exit", "/quit")
_EFFORTS = ("low", "medium", "high")
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
    *("typical_p", "xtc_probability", "xtc_threshold"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
)
_FIELD_TYPES = typing.get_type_hints(CommonFields, include_extras=True)
# The types are the daemon's own, so a value that is taken here is not refused with each message.
_PARAMETER_TYPES: dict[str, Any] = {name: _FIELD_TYPES[name] for name in _SAMPLING} | {
    "num_predict": Annotated[int, Meta(ge=-2)],
    "stop": StopStrings,
}
# Ollama's parameters that say how a model is loaded, and our settings for them.
_FOR_LOADING = {"num_ctx": "context", "num_gpu": "gpu_layers", "num_thread": "threads"}
_HELP = f"""\
/model [NAME]              Go on with another model. /load NAME does so in a new conversation
/list                      List the models
/system [TEXT]             Set the system prompt, as /set system does
/set parameter NAME VALUE  Such as temperature 0. Without a name, it lists them
/set think [EFFORT]        Turn reasoning on. Also /think, /nothink and /set nothink
/set format json           Answer in JSON, until /set noformat
/set quiet                 Leave out the speed, until /set verbose
/show [WHAT]               info, system, parameters, template, license or modelfile
/image FILE                Add a picture to the next message. A path like ./a.png does so too
/save NAME                 Keep these settings and this conversation as a model of that name
/clear                     Forget the conversation
/bye                       Leave, as Ctrl-D does

The word `{DEFAULT}` as a prompt or a value brings back the model's own.
Text between {QUOTES} and {QUOTES} may have several lines, and is never taken for a command."""


def converse(conversation: Conversation) -> None:
    """Answers what the user types until the chat ends. An error costs only its own message."""
    conversation.daemon.ask("GET", "/v1/models")  # so that nobody types a question in vain
    remark("/? lists the commands.")
    commands = _Commands(conversation)
    for entry in typed(commands.names):
        try:
            if not isinstance(entry, Command):
                conversation.take_turn(entry)
            elif entry.name in _ENDINGS:
                return
            else:
                remark(commands.obey(entry))
        except UserError as error:
            click.secho(printable(str(error)), fg="red", err=True)
        except KeyboardInterrupt:
            click.echo()


class _Commands:
    """Each command takes the text after its name and returns its reply, or raises UserError."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._settings = conversation.settings
        self._daemon = conversation.daemon
        self._by_name: dict[str, Callable[[str], str]] = {
            "/help": lambda _: _HELP,
            "/?": lambda _: _HELP,
            "/model": self._model,
            "/load": self._load,
            "/list": self._list,
            "/system": self._system,
            "/set": self._set,
            "/think": lambda effort: self._set(f"think {effort}"),
            "/nothink": lambda rest: self._set(f"nothink {rest}"),
            "/show": self._show,
            "/image": self._image,
            "/save": self._save,
            "/clear": self._clear,
        }
        self.names = [*self._by_name, *_ENDINGS]

    def obey(self, command: Command) -> str:
        if command.name not in self._by_name:
            near = difflib.get_close_matches(command.name.lower(), self.names, n=1, cutoff=0.7)
            hint = f"Did you mean {near[0]}?" if near else "/? lists them."
            raise UserError(
                f"Unknown command {command.name}. {hint} To send it, put it between {QUOTES}."
            )
        return self._by_name[command.name](command.argument)

    def _model(self, name: str) -> str:
        if name:
            name = self._daemon.chat_model_named(name)
            remark(f"Loading {name}")
            # Without messages this only loads it. If that fails, the chat keeps its model.
            self._daemon.ask(
                "POST", "/api/chat", {"model": name, "keep_alive": self._settings.keep_alive}
            )
            self._settings.model = name
        return f"The model is {self._daemon.chat_model_named(self._settings.model)}."

    def _load(self, name: str) -> str:
        if not name:
            raise UserError("Name a model, as in /load NAME. /list lists them.")
        reply = self._model(name)
        self._conversation.forget()
        return f"{reply} The conversation is new."

    def _list(self, _: str) -> str:
        models = self._daemon.ask("GET", "/v1/models")["data"]
        return "\n".join(model["id"] for model in models if model["kind"] == "chat")

    def _system(self, text: str) -> str:
        if not text:
            return self._show("system")
        self._settings.system = None if text == DEFAULT else text
        return f"The system prompt is {'set' if self._settings.system else 'the default'}."

    def _set(self, text: str) -> str:
        settings = self._settings
        match text.split():
            case ["system", *_]:
                return self._system(text.removeprefix("system").strip())
            case ["parameter"]:
                return f"The parameters are {', '.join(_PARAMETER_TYPES)}."
            case ["parameter", name, *_]:
                return self._set_parameter(name, "".join(text.split(maxsplit=2)[2:]))
            case ["think"] | ["think", "true" | "on"]:
                settings.think = True
                return "Reasoning is on."
            case ["nothink"] | ["think", "false" | "off"]:
                settings.think = False
                return "Reasoning is off."
            case ["think", effort] if effort in (*_EFFORTS, DEFAULT):
                settings.think = None if effort == DEFAULT else effort
                return f"Reasoning is at its {effort} effort."
            case ["think", *_]:
                raise UserError(f"The efforts are {', '.join(_EFFORTS)}.")
            case ["format", "json"] | ["noformat"]:
                settings.format = "json" if text.startswith("format") else None
                return f"Answers are {'JSON' if settings.format else 'free text'}."
            case ["verbose" | "quiet" as word]:
                settings.shows_speed = word == "verbose"
                return f"The speed is {'shown' if settings.shows_speed else 'left out'}."
            case []:
                return "\n".join(line for line in _HELP.splitlines() if "/set " in line)
        raise UserError(f"Unknown command /set {text}. /set alone lists them.")

    def _set_parameter(self, name: str, text: str) -> str:
        if name in _FOR_LOADING:
            raise UserError(
                f"A chat cannot change {name}. Set `{_FOR_LOADING[name]}` in the configuration."
            )
        if name not in _PARAMETER_TYPES:
            raise UserError(f"{name} is not one of the parameters: {', '.join(_PARAMETER_TYPES)}.")
        if not text:
            raise UserError(f"Give a value after {name}, or `{DEFAULT}`.")
        if text == DEFAULT:
            self._settings.parameters.pop(name, None)
            return f"{name} is the default."
        try:
            given = shlex.split(text) if name == "stop" else _number_in(text)
            self._settings.parameters[name] = msgspec.convert(given, _PARAMETER_TYPES[name])
        except ValueError as error:
            raise UserError(f"{name} cannot be {text}: {error}.") from None
        return f"{name} is {text}."

    def _show(self, what: str) -> str:
        card = self._daemon.ask("POST", "/api/show", {"model": self._settings.model})
        system = self._settings.system or card.get("system", "")
        in_chat = "\n".join(f"{k} {v}" for k, v in self._settings.parameters.items())
        parameters = [("set by the model", card["parameters"]), ("set in this chat", in_chat)]
        match what:
            case "" | "info":
                details = card["details"]
                facts = [
                    ("model", self._daemon.chat_model_named(self._settings.model)),
                    ("architecture", details["family"]),
                    ("parameters", details["parameter_size"]),
                    ("quantisation", details["quantization_level"]),
                    ("capabilities", ", ".join(card["capabilities"])),
                    ("system prompt", system),
                ]
                return as_facts([*facts, *parameters])
            case "parameters":
                return as_facts(parameters)
            case "system":
                return system or "There is no system prompt."
            case "template" | "license" | "modelfile":
                return card.get(what) or f"The model has no {what}."
        raise UserError("/show takes info, system, parameters, template, license or modelfile.")

    def _image(self, name: str) -> str:
        if not name:
            raise UserError("Name a file, as in /image photo.jpg.")
        return f"{self._conversation.add_image(name)} goes with your next message."

    def _save(self, name: str) -> str:
        if not name:
            raise UserError("Give a name, as in /save my-chat.")
        settings, messages = self._settings, self._conversation.messages
        source = self._daemon.chat_model_named(settings.model)
        # A new model's messages replace its source's, which are the start of this conversation.
        earlier = self._daemon.ask("POST", "/api/show", {"model": source}).get("messages") or []
        texts = [{"role": message.role, "content": message.text} for message in messages]
        body: Json = {"model": name, "from": source, "system": settings.system}
        body |= {"parameters": settings.parameters, "messages": [*earlier, *texts]}
        steps: list[Json] = []
        self._daemon.follow("/api/create", body, steps.append)
        # Only the stream names the parameters that a model cannot keep.
        for step in steps[:-1]:
            remark(f"In {name}, {step['status'].removesuffix(' here')}.")
        self._conversation.note_saved_as(self._daemon.chat_model_named(name))
        # The name by which the chat knew its model may now stand for the saved one.
        settings.model = self._daemon.chat_model_named(settings.model)
        has_images = any(message.images for message in messages)
        return (
            f"Saved{' without the images' if has_images else ''}. /load {name} goes on from here."
        )

    def _clear(self, _: str) -> str:
        self._conversation.forget()
        return "The conversation is forgotten."


def _number_in(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)):
            return int(text) if text.lstrip("+-").isdigit() else float(text)
    raise ValueError("it must be a number")
