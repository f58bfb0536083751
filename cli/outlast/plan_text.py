"""A plan's figures, as `outlast plan` prints them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from outlast.dry_run import dry_run_table
from outlast.plan_figures import Figures
from outlast_api.job import JobSpec
from outlast_api.training_spec import SAMPLE_NAMES

_SHAPE = {
    "tp": "TP",
    "pp": "PP",
    "interleave": "Interleave",
    "microBatchSize": "Micro-batch",
    "recompute": "Recompute",
    "zero": "ZeRO",
}


def text_of(spec: JobSpec, figures: Figures) -> str:
    rows = _job(spec, figures) | _choice(spec, figures) | _costs(spec, figures)
    lines = (
        f"{name if index == 0 else '':<14}{line}"
        for name, value in rows.items()
        for index, line in enumerate(value if isinstance(value, list) else [value])
    )
    sections = ["\n".join(lines)]
    if figures["alternatives"]:
        sections.append(_alternatives(figures["alternatives"]))
    if len(figures["byNodeCount"]) > 1:
        sections.append(_by_node_count(figures["byNodeCount"]))
    if "dryRun" in figures:
        sections.append(dry_run_table(figures["dryRun"]))
    return "\n\n".join(sections)


def _job(spec: JobSpec, figures: Figures) -> dict[str, Any]:
    batch = f"{'up to ' * figures['hasSmallerBatches']}{figures['globalBatchSize']:,}"
    if spec.objective == "pretrain":
        batch += f" x {spec.data.sequence_length:,} tokens"
    else:
        batch += f" {SAMPLE_NAMES[spec.objective]}"
        batch += "" if spec.training.global_batch_size else ", or fewer with little data"
    return {
        "Parameters": f"{figures['parameters']:,}",
        "Steps": f"{figures['steps']:,}" if figures["steps"] else "depend on the size of the data",
        "Global batch": batch,
    }


def _choice(spec: JobSpec, figures: Figures) -> dict[str, Any]:
    return {
        "Nodes": f"{figures['nodes']} of {spec.nodes.count}, "
        f"each with {spec.nodes.workers} x {figures['device']}",
        "Layout": "DP {dp}, TP {tp}, PP {pp}".format(**figures),
        "Stage layers": ", ".join(map(str, figures["stageLayers"])),
        **{title: figures[key] for key, title in _SHAPE.items() if key not in ("tp", "pp")},
        "Why": figures["reasons"],
    }


def _costs(spec: JobSpec, figures: Figures) -> dict[str, Any]:
    seconds, bound = figures["stepSeconds"], ""
    if spec.objective != "pretrain":
        bound = f", if every conversation has {spec.data.sequence_length:,} tokens"
    memory = figures["memoryGiBByPart"].items()
    shares = ((name, part / seconds) for name, part in figures["stepSecondsByPart"].items())
    rows = {
        "Memory": [
            f"{figures['memoryGiB']:.1f} GiB for each worker (estimate)",
            ", ".join(f"{name} {size:.1f}" for name, size in memory if size >= 0.05),
        ],
        "Host memory": _host_memory(figures["hostMemory"]) if figures["hostMemory"] else [],
        "Step": [
            f"{_amount(seconds)} s at {figures['mfu']:.0%} MFU (estimate{bound})",
            ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.005),
        ],
    }
    # A CPU's speed is only nominal, which is no base for a forecast.
    if figures["gpuHours"]:
        days, hours = _amount(figures["days"]), _amount(figures["gpuHours"])
        rows["Run"] = [f"{days} days and {hours} GPU-hours, without failures"]
    size, rate = _bytes(figures["checkpointBytes"]), _bytes(figures["checkpointBytesPerSecond"])
    rows["Checkpoint"] = [f"{size}; one every {spec.checkpoint.max_interval} needs {rate}/s in all"]
    return rows


def _host_memory(host: Figures) -> list[str]:
    wanted, most, given = (host[f"{key}GiB"] for key in ("wanted", "mostWanted", "given"))
    line = f"{wanted:.0f} GiB for each node, with snapshots of {host['shareGiB']:.1f} GiB"
    lines = [f"{line}; up to {most:.0f} GiB on fewer nodes" if most > wanted else line]
    if given and given < most:
        lines.append(f"warning: spec.pods.worker gives only {given:.0f} GiB")
    return lines


def _alternatives(others: list[Figures]) -> str:
    rows = (
        [each["dp"], *(each[key] for key in _SHAPE), f"{each['memoryGiB']:.1f}", each["reason"]]
        for each in others
    )
    return _table("Next best", ["DP", *_SHAPE.values(), "GiB", "Why not"], rows)


def _by_node_count(entries: list[Figures]) -> str:
    alike = defaultdict(list)
    for entry in entries:
        alike[tuple(entry.get(key, "-") for key in _SHAPE)].append(entry)
    rows = (
        [*shape, _span(group, "mfu"), _ranges(entry["count"] for entry in group)]
        for shape, group in alike.items()
    )
    title = "By node count, with as many replicas as there is room for"
    if len(entries) <= entries[-1]["count"] - entries[0]["count"]:
        title += f" ({len(entries)} counts, evenly spaced)"
    return _table(title, [*_SHAPE.values(), "MFU", "Nodes"], rows)


def _span(entries: list[Figures], key: str) -> str:
    if not entries[0]["fits"]:
        return "nothing fits"
    least, most = (round(100 * pick(entry[key] for entry in entries)) for pick in (min, max))
    return f"{least}%" if least == most else f"{least}-{most}%"


def _ranges(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends)


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
    return "\n  ".join([title, *lines])


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def _bytes(size: float) -> str:
    return f"{_amount(size / 1e9)} GB" if size >= 1e8 else f"{_amount(size / 1e6)} MB"
