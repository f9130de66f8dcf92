"""`sdcpd bench`."""

import asyncio
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sdcpd.cli.options import AnyPath, draft_option, json_option, model_option

if TYPE_CHECKING:
    from sdcpd.bench.measure import Workload

Positive = click.IntRange(min=1)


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
    "--clients",
    "num_clients",
    type=click.IntRange(1, 64),
    default=1,
    metavar="N",
    help="Send N prompts at once, and report their total rate.",
)
@click.option("--max-tokens", type=click.IntRange(min=2), default=128, show_default=True)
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
    type=click.Choice(["cache", "overhead", "recovery"]),
    help="Measure a daemon that the benchmark starts itself, with --model and --draft.",
)
@model_option
@draft_option
@json_option
def bench(
    servers: dict[str, str],
    prompt_file: Path | None,
    rewrite: bool,
    extras: dict[str, str],
    keys: dict[str, str],
    suite: str | None,
    model: str | None,
    drafts: tuple[str, ...],
    as_json: bool,
    **shape: Any,
) -> None:
    """Compare running OpenAI-compatible servers, prompt by prompt. Ratios are against the first.

    \b
    sdcpd bench plain=http://127.0.0.1:8642 sdcpd=http://127.0.0.1:8642 \\
        --extra 'plain={"speculative": false}'
    """
    from rich.console import Console

    from sdcpd.bench.measure import Workload, describe_servers, run_benchmark
    from sdcpd.bench.prompts import OWN_PROMPTS, REWRITE_PROMPTS, read_prompts
    from sdcpd.bench.report import as_table, summarise

    if bool(servers) == bool(suite) or (servers and (model or drafts)):
        raise click.UsageError(
            "Give servers as NAME=URL, or else --suite with any --model and --draft."
        )
    workload = Workload(
        read_prompts(prompt_file or (REWRITE_PROMPTS if rewrite else OWN_PROMPTS)), **shape
    )
    if suite:
        flags = [*([f"--model={model}"] if model else []), *(f"--draft={spec}" for spec in drafts)]
        figures = asyncio.run(_run_suite(suite, flags, workload))
        lines = "\n".join(f"{value:10.2f}  {name}" for name, value in figures.items())
        click.echo(json.dumps(figures, indent=1) if as_json else lines)
        return
    samples = asyncio.run(run_benchmark(describe_servers(servers, extras, keys), workload))
    rows = summarise(samples, list(servers))
    if as_json:
        click.echo(
            json.dumps({"summary": rows, "samples": samples}, default=dataclasses.asdict, indent=1)
        )
    else:
        Console(width=200).print(as_table(rows))


async def _run_suite(name: str, flags: list[str], workload: "Workload") -> dict[str, float]:
    from sdcpd.bench.measure import http_session
    from sdcpd.bench.suites import SUITES

    with tempfile.TemporaryDirectory() as folder:
        async with http_session() as http:
            return await SUITES[name](http, flags, Path(folder), workload)
