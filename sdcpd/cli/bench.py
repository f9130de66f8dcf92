"""`sdcpd bench`."""

import asyncio
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import click

from sdcpd.cli.options import (
    AnyPath,
    config_option,
    draft_option,
    json_option,
    model_option,
    state_option,
    threads_option,
)

Positive = click.IntRange(min=1)
# These measure named servers too, beside their own daemon.
SUITES_WITH_PEERS = ("core", "disk")
LEGEND = "In brackets are 95% intervals. This machine:"


def _named_values(
    context: click.Context, option: click.Parameter, items: tuple[str, ...]
) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    named = {name: value for name, _, value in pairs if name and value}
    if len(named) < len(pairs):
        raise click.BadParameter("write each as NAME=VALUE, with a name of its own")
    return named


@click.command()
@click.argument("servers", metavar="[NAME=URL]...", nargs=-1, callback=_named_values)
@click.option(
    "--prompts",
    "prompt_file",
    type=AnyPath,
    metavar="FILE",
    help="Prompts in Spec-Bench's format, in place of the built-in ones.",
)
@click.option(
    "--rewrite", is_flag=True, help="Use built-in prompts that ask for code to be edited."
)
@click.option("--first", "num_prompts", type=Positive, metavar="N", help="Send only N prompts.")
@click.option(
    "--prompt-tokens",
    type=click.IntRange(0, 1 << 20),
    default=0,
    metavar="N",
    help="Lengthen each prompt to N tokens with the text of the others.",
)
@click.option(
    "--shared-tokens",
    type=click.IntRange(0, 1 << 20),
    default=0,
    metavar="N",
    help="Put the same N tokens before every prompt, and let servers cache them.",
)
@click.option(
    "--seconds",
    "limit_s",
    type=click.FloatRange(min=0),
    metavar="S",
    help="Send fewer prompts if all would take longer than this.",
)
@click.option(
    "--clients",
    "num_clients",
    type=click.IntRange(1, 64),
    default=1,
    metavar="N",
    help="Send N prompts at once, and report their total rate.",
)
@click.option(
    "--max-tokens",
    type=click.IntRange(min=2),
    help="[default: 128; 64 for --suite short, 16 for images]",
)
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, show_default=True)
@click.option(
    "--extra",
    "extras",
    metavar="NAME=JSON",
    multiple=True,
    callback=_named_values,
    help="Request fields for one server.",
)
@click.option(
    "--api-key",
    "keys",
    metavar="NAME=KEY",
    multiple=True,
    callback=_named_values,
    help="The key of one server.",
)
@click.option(
    "--suite",
    type=click.Choice(
        ["cache", "core", "disk", "images", "overhead", "passes", "recovery", "short"]
    ),
    help="Measure a daemon that the benchmark starts itself, with --model and --draft.",
)
@click.option(
    "--llama-server",
    type=click.Path(exists=True, dir_okay=False, executable=True, path_type=Path),
    metavar="PROGRAM",
    help="llama.cpp's server, for --suite short or images to start and compare.",
)
@model_option
@draft_option
@threads_option
@config_option
@state_option
@json_option
def bench(
    servers: dict[str, str],
    prompt_file: Path | None,
    rewrite: bool,
    extras: dict[str, str],
    keys: dict[str, str],
    suite: str | None,
    llama_server: Path | None,
    model: str | None,
    drafts: tuple[str, ...],
    threads: int | None,
    file: Path | None,
    state_dir: str | None,
    as_json: bool,
    **shape: Any,
) -> None:
    """Compare running OpenAI-compatible servers, prompt by prompt. Ratios are against the first.

    The last is also set against each of the others. Every ratio comes with its 95% interval.
    With no server and no --suite, it compares the running daemon with and without speculation.

    \b
    sdcpd bench
    sdcpd bench llama-server=127.0.0.1:8080 sdcpd=127.0.0.1:8642
    """
    from rich.console import Console

    from sdcpd.bench import images, short_passes
    from sdcpd.bench.figures import figures_as_json, figures_as_text
    from sdcpd.bench.machine import MachineWatch
    from sdcpd.bench.measure import Server, Workload, describe_servers, run_benchmark
    from sdcpd.bench.own_daemon import Setup
    from sdcpd.bench.prompts import OWN_PROMPTS, REWRITE_PROMPTS, read_prompts
    from sdcpd.bench.report import compare, comparisons_as_table, rows_as_table, summarise
    from sdcpd.bench.suites import SUITES
    from sdcpd.cli.client import daemon_named_by

    if servers and suite and suite not in SUITES_WITH_PEERS:
        raise click.UsageError(
            f"Of the suites, only {' and '.join(SUITES_WITH_PEERS)} take servers as NAME=URL."
        )
    if shape["shared_tokens"] and (suite or not servers):
        raise click.UsageError("--shared-tokens is for servers given as NAME=URL, with no --suite.")
    if (model or drafts or threads) and not suite:
        raise click.UsageError(
            "--threads, --model and --draft are for the daemon that --suite starts."
        )
    if llama_server and suite not in ("images", "short"):
        raise click.UsageError("--llama-server is for --suite short and --suite images.")
    if suite == "images" and (
        any((prompt_file, rewrite, shape["prompt_tokens"])) or shape["num_clients"] > 1
    ):
        raise click.UsageError("--suite images has its own prompts, and one client.")
    if suite == "short" and (
        any((model, drafts, prompt_file, rewrite, shape["prompt_tokens"], shape["temperature"]))
        or shape["num_clients"] > 1
    ):
        raise click.UsageError("--suite short has its own models, prompts, sampling and clients.")
    if (extras or keys) and not (servers or suite):
        raise click.UsageError("--extra and --api-key are for servers given as NAME=URL.")
    if (file or state_dir) and (servers or suite):
        raise click.UsageError("--config and --state-dir find the running daemon; give no other.")
    lengths = {"short": short_passes.ANSWER_TOKENS, "images": images.ANSWER_TOKENS}
    shape["max_tokens"] = shape["max_tokens"] or lengths.get(suite or "", Workload.max_tokens)
    workload = Workload(
        read_prompts(prompt_file or (REWRITE_PROMPTS if rewrite else OWN_PROMPTS)), **shape
    )
    compared = describe_servers(servers, extras, keys)
    watch = MachineWatch()
    if suite:
        with tempfile.TemporaryDirectory() as folder:
            setup = Setup(Path(folder), model, drafts, threads, compared, llama_server)
            figures = asyncio.run(SUITES[suite](setup, workload))
        if as_json:
            _print_json(figures_as_json(figures) | {"machine": watch.so_far()})
        else:
            click.echo(f"{figures_as_text(figures)}\n\n{LEGEND} {watch.so_far()}.")
        return
    if not compared:
        daemon = daemon_named_by(file, state_dir)
        daemon.ask("GET", "/v1/models")  # for its advice, if the daemon is absent or wants a key
        plain = Server("plain", daemon.api, {"speculative": False})
        compared = [plain, Server("sdcpd", daemon.api)]
    samples = asyncio.run(run_benchmark(compared, workload))
    machine, names = watch.so_far(), [server.name for server in compared]
    rows, comparisons = summarise(samples, names), compare(samples, names)
    if as_json:
        _print_json(
            {"machine": machine, "comparisons": comparisons, "summary": rows, "samples": samples}
        )
        return
    console = Console(width=200)
    console.print(rows_as_table(rows))
    if comparisons:
        console.print(comparisons_as_table(comparisons))
    click.echo(f"{LEGEND} {machine}.")


def _print_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps(result, default=dataclasses.asdict, indent=1))
