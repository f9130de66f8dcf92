"""Finds or starts a daemon that serves the model which `sdcpd run` was given."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import click
from msgspec.structs import replace

from sdcpd.api_client import Json, Refused
from sdcpd.cli.client import DaemonClient, NotRunning
from sdcpd.cli.signals import exit_on_ending_signals
from sdcpd.cli.system_service import settings
from sdcpd.config.catalogue import Catalogue
from sdcpd.config.reading import load_config
from sdcpd.config.settings import DEFAULT_MODEL, Config
from sdcpd.errors import UserError
from sdcpd.models.pairing import AUTO, pair
from sdcpd.models.progress import progress
from sdcpd.models.spec import Repository, parse_hub_spec, parse_spec
from sdcpd.models.store import ModelStore
from sdcpd.puller.pull import pull

# A first start pulls its model, which may be large.
START_LIMIT_S = 6 * 3600
POLL_S = 0.1


@contextlib.contextmanager
def daemon_for(
    spec: str,
    file: Path | None,
    state_dir: str | None,
    threads: int | None,
    must_see: bool,
    context: int | None = None,
) -> Iterator[tuple[DaemonClient, str]]:
    """Yields a daemon that serves the model, and the name by which it knows that model."""
    given = {"--threads": threads, "--context": context}
    loading = [f"{flag}={value}" for flag, value in given.items() if value]
    with settings(file, {"state_dir": state_dir}) as config:
        running = _running_daemon(config)
    if running and (name := _name_at(running, spec, config, must_see)):
        for flag in loading:
            click.echo(f"A daemon is running already, so {flag} is not used.", err=True)
        yield running, name
        return
    config = load_config(file, {"state_dir": state_dir})
    with contextlib.ExitStack() as stack:
        if running:  # it holds the state folder
            config = replace(config, state_dir=stack.enter_context(tempfile.TemporaryDirectory()))
        flags = [f"--config={file}"] if file else []
        flags += loading
        flags += _model_flags(spec, config)
        daemon = stack.enter_context(_own_daemon(flags, config))
        yield daemon, daemon.ask("GET", "/status")["model"]


def _running_daemon(config: Config) -> DaemonClient | None:
    """Returns the running daemon, if there is one, once it has finished starting."""
    deadline = time.monotonic() + START_LIMIT_S
    try:
        daemon = DaemonClient(config)
        while daemon.ask("GET", "/status")["status"] == "loading" and time.monotonic() < deadline:
            time.sleep(10 * POLL_S)
    except NotRunning:
        return None
    return daemon


def _name_at(daemon: DaemonClient, text: str, config: Config, must_see: bool) -> str | None:
    """Finds the daemon's name for a model, after having it pulled if need be.

    It is None for a local file or folder that the daemon does not offer. If it `must_see`, a copy
    without the projector that lies beside the file does not count.
    """
    if not _is_local(text):
        try:
            daemon.ask("POST", "/api/show", {"model": text})
        except Refused as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise
            if parse_hub_spec(text) is None:
                raise  # The daemon knows best why it has no such model.
        else:
            return text
    spec = parse_spec(text)
    if isinstance(spec, Repository):
        _pull_at(daemon, text)
        return spec.name if spec.has_tag else spec.id
    file = pull(ModelStore(config.models_path), spec)
    offered = daemon.ask("GET", "/api/tags")["models"]
    names = [model["name"] for model in offered if model["digest"] == file.digest.hex()]
    if must_see and pair(Path(file.path), AUTO).path:
        names = [name for name in names if daemon.sees(name)]
    return next(iter(names), None)


def _is_local(text: str) -> bool:
    """Says whether the text is meant as a path. A folder `qwen3` must not hide `qwen3:8b`."""
    try:
        return not isinstance(parse_spec(text), Repository)
    except UserError:
        return text.startswith(("/", ".", "~"))


def _pull_at(daemon: DaemonClient, name: str) -> None:
    """Has the daemon pull a model, since a system service has a store of its own."""
    with contextlib.ExitStack() as bar:
        label, report = None, None

        def show(event: Json) -> None:
            nonlocal label, report
            if "total" not in event:
                return
            if report is None or event["status"] != label:
                bar.close()
                label = event["status"]
                report = bar.enter_context(progress(label))
            report(event["completed"], event["total"])

        daemon.follow("/api/pull", {"model": name}, show)


def _model_flags(text: str, config: Config) -> list[str]:
    catalogue = Catalogue(config)
    known = None if _is_local(text) else catalogue.find(text)
    if known and known == catalogue.default:
        # It keeps its drafters and its other settings. Unless it is named, a first start may
        # choose another.
        drafts = ("auto",) if config.drafts == "auto" else config.drafts or ("none",)
        named = [f"--model={config.model}", *(f"--draft={draft}" for draft in drafts)]
        return named if config.model == DEFAULT_MODEL else []
    if known is None:
        return [f"--model={text}"]
    # By its name, it keeps its table or its Modelfile. A table with no name goes by its model.
    is_unnamed = known.is_configured and all(table.name != known.name for table in config.models)
    return [f"--model={known.entry.model if is_unnamed else known.name}"]


@contextlib.contextmanager
def _own_daemon(flags: list[str], config: Config) -> Iterator[DaemonClient]:
    exit_on_ending_signals()
    process = subprocess.Popen(
        [
            *(sys.executable, "-P", "-m", "sdcpd", "serve", *flags),
            *("--host=127.0.0.1", "--port=0", f"--state-dir={config.state_path}"),
            # It may lack their models, and they would slow the chat down.
            "--no-resume",
        ],
        stdin=subprocess.DEVNULL,
        env={"SDCPD_LOG_LEVEL": "warning", **os.environ, "SDCPD_SDCP_PORT": "0"},
        start_new_session=True,  # Ctrl-C stops an answer, and not the daemon
    )
    try:
        click.secho("Starting a daemon for this chat", dim=True, err=True)
        yield _once_ready(process, replace(config, state_dir=str(config.state_path)))
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


def _once_ready(process: subprocess.Popen[bytes], config: Config) -> DaemonClient:
    deadline = time.monotonic() + START_LIMIT_S
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(NotRunning):
            daemon = DaemonClient(config, process)
            if daemon.ask("GET", "/status")["status"] == "ok":
                return daemon
        time.sleep(POLL_S)
    raise UserError("The daemon did not start.")
