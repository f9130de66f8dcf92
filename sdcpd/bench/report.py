"""Sums samples up by task and server, and sets the last server against each of the others."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.markup import escape
from rich.table import Table

from sdcpd.bench.estimate import Estimate, divide, estimate, ratio_of_sums
from sdcpd.bench.measure import Sample, decode_rate

ALL_TASKS = "all"


@dataclass(frozen=True)
class Row:
    """One server on one task. A ratio above 1 means that it beat the first server."""

    task: str
    server: str
    prompts: int
    mean_prompt_tokens: int
    tokens: int
    tokens_per_second: float | None
    decode_ratio: float | None
    decode_interval: tuple[float, float] | None
    first_token_s: float
    first_token_ratio: float | None
    first_token_interval: tuple[float, float] | None
    tokens_per_round: float | None


@dataclass(frozen=True)
class Comparison:
    """One server against another. A ratio above 1 means that it beat the other."""

    server: str
    against: str
    decode: Estimate
    first_token: Estimate
    # The task in which its ratio for decoding is lowest, and that ratio.
    worst_task: str
    worst_task_decode: Estimate


def decode_ratio(own: Sequence[Sample], others: Sequence[Sample]) -> Estimate:
    """Divides one rate by another, from samples that were taken in pairs."""

    def ratio(pairs: Sequence[tuple[Sample, Sample]]) -> float | None:
        return divide(decode_rate([a for a, _ in pairs]), decode_rate([b for _, b in pairs]))

    return estimate(list(zip(own, others, strict=True)), ratio)


def times_sooner(own: Sequence[Sample], others: Sequence[Sample]) -> Estimate:
    pairs = zip(others, own, strict=True)
    return ratio_of_sums([(a.first_token_s, b.first_token_s) for a, b in pairs])


def _by_task(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    tasks = dict.fromkeys(sample.task for sample in samples)
    return {task: [s for s in samples if s.task == task] for task in tasks}


def _of(server: str, samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.server == server]


def summarise(samples: Sequence[Sample], servers: Sequence[str]) -> list[Row]:
    rows = []
    for task, group in [*_by_task(samples).items(), (ALL_TASKS, list(samples))]:
        baseline = _of(servers[0], group)
        for server in servers:
            own = _of(server, group)
            tokens = sum(s.num_tokens for s in own)
            decode, sooner = decode_ratio(own, baseline), times_sooner(own, baseline)
            rows.append(
                Row(
                    task,
                    server,
                    prompts=len(own),
                    mean_prompt_tokens=sum(s.prompt_tokens for s in own) // len(own),
                    tokens=tokens,
                    tokens_per_second=decode_rate(own),
                    decode_ratio=decode.value,
                    decode_interval=decode.interval,
                    first_token_s=sum(s.first_token_s for s in own) / len(own),
                    first_token_ratio=sooner.value,
                    first_token_interval=sooner.interval,
                    tokens_per_round=divide(tokens, sum(s.num_rounds or 0 for s in own)),
                )
            )
    return rows


def compare(samples: Sequence[Sample], servers: Sequence[str]) -> list[Comparison]:
    """Sets the last server against each of the others, the one that decodes fastest first."""
    *others, last = servers
    comparisons = []
    for other in sorted(others, key=lambda name: -(decode_rate(_of(name, samples)) or 0)):
        by_task = {
            task: decode_ratio(_of(last, group), _of(other, group))
            for task, group in _by_task(samples).items()
        }
        worst = min(by_task, key=lambda task: by_task[task].value or float("inf"))
        both = _of(last, samples), _of(other, samples)
        comparisons.append(
            Comparison(last, other, decode_ratio(*both), times_sooner(*both), worst, by_task[worst])
        )
    return comparisons


def rows_as_table(rows: Sequence[Row]) -> Table:
    def shown(value: float | None, pattern: str) -> str:
        return "-" if value is None else pattern.format(value)

    table = Table("task", "server", box=box.MARKDOWN)
    for heading in ("tokens/s", "ratio", "first token", "sooner", "tokens a round"):
        table.add_column(heading, justify="right")
    for row in rows:
        is_baseline = row.server == rows[0].server
        decode = Estimate(row.decode_ratio, row.decode_interval, row.prompts)
        sooner = Estimate(row.first_token_ratio, row.first_token_interval, row.prompts)
        table.add_row(
            escape(row.task) if is_baseline else "",
            escape(row.server),
            shown(row.tokens_per_second, "{:.1f}"),
            "" if is_baseline else decode.shown("x"),
            f"{row.first_token_s:.2f} s",
            "" if is_baseline else sooner.shown("x"),
            shown(row.tokens_per_round, "{:.2f}"),
        )
    return table


def comparisons_as_table(comparisons: Sequence[Comparison]) -> Table:
    table = Table(escape(f"{comparisons[0].server} against"), box=box.MARKDOWN)
    for heading in ("decoding", "first token", "worst task", "pairs"):
        table.add_column(heading, justify="right")
    for each in comparisons:
        is_fastest = each is comparisons[0] and len(comparisons) > 1
        table.add_row(
            escape(each.against) + (", the fastest" if is_fastest else ""),
            each.decode.shown("x"),
            each.first_token.shown("x"),
            f"{escape(each.worst_task)}: {each.worst_task_decode.shown('x')}",
            str(each.decode.pairs),
        )
    return table
