"""Turns the comparison's results into tables and a chart."""

import itertools
import json
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.interleaved import spread

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {
    "chat": "Chat mix",
    "stream": "One stream",
    "prefill": "Prefill",
    "agent": "Agent mix",
    "long": "Long context",
    "arrival": "Gap, ms",
}
ENGINES = ("headrace", "llama.cpp", "ik_llama.cpp", "OpenVINO", "transformers")
FIELDS = {"model", "bits", "shorten", "engine", "workload", "turn", "value", "share"}
Rows = list[dict[str, Any]]


def _distinct(rows: Rows, field: str) -> list[Any]:
    return list(dict.fromkeys(row[field] for row in rows))


def _where(rows: Rows, **fields: Any) -> Rows:
    return [row for row in rows if fields.items() <= row.items()]


def speed(row: dict[str, Any]) -> float:
    return 1 / row["value"] if row["workload"] == "arrival" else row["value"]


def _best_by_turn(rows: Rows) -> Rows:
    return [max(_where(rows, turn=turn), key=speed) for turn in _distinct(rows, "turn")]


def _leads(rows: Rows) -> list[float]:
    """In each turn of one workload, over the best peer."""
    ours, theirs = _where(rows, engine="headrace"), [row for row in rows if row["engine"] != "headrace"]
    return [speed(own) / speed(best) for own, best in zip(ours, _best_by_turn(theirs))]


def _figure(rows: Rows) -> str:
    if not rows:
        return ""
    value = statistics.median(row["value"] for row in _best_by_turn(rows))
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def _shortening(rows: Rows) -> str:
    return "" if rows[0]["shorten"] == 1 else f", lengths ÷ {rows[0]['shorten']}"


def tables(rows: Rows, widths: str = "Bits") -> str:
    lines = []
    for model in _distinct(rows, "model"):
        engines = [name for name in ENGINES if _where(rows, model=model, engine=name)]
        heads = [model, widths, *engines, "Ratio to the best peer", "Share of the bound"]
        lines += [f"| {' | '.join(heads)} |", "|---" + "|--:" * (len(heads) - 1) + "|"]
        for (workload, title), bits in itertools.product(TITLES.items(), _distinct(rows, "bits")):
            if case := _where(rows, model=model, bits=bits, workload=workload):
                share = statistics.median(row["share"] for row in _where(case, engine="headrace"))
                cells = [
                    title + _shortening(case),
                    str(bits),
                    *(_figure(_where(case, engine=name)) for name in engines),
                ]
                cells += [
                    spread(leads) if (leads := _leads(case)) else "",
                    "" if workload == "arrival" else f"{share:.0%}",
                ]
                lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


def chart(rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure

    models, widths, workloads = _distinct(rows, "model"), _distinct(rows, "bits"), list(TITLES)[:3]
    figure = Figure(figsize=(2 + 3 * len(models), 3.4), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), sharey=True, squeeze=False)[0], models):
        for place, (bits, color) in enumerate(zip(widths, ("#16537e", "#3d8fc4", "#a3cbe5"))):
            cases = (_where(rows, model=model, bits=bits, workload=name) for name in workloads)
            leads = [statistics.median(_leads(case) or [float("nan")]) for case in cases]
            places = [index + 0.28 * (place - (len(widths) - 1) / 2) for index in range(len(workloads))]
            axes.bar_label(axes.bar(places, leads, 0.26, color=color, label=f"{bits} bits"), fmt="%.1f", fontsize=8)
        axes.axhline(1, color="#c0392b", linewidth=1, label="best peer")
        axes.set_xticks(range(len(workloads)), [TITLES[name] for name in workloads])
        axes.set_xlim(-0.5, len(workloads) - 0.5)  # also where some were not run
        axes.set_title(model)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("headrace ÷ best peer")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def kept_results(folder: Path) -> Rows:
    """The folder outlives versions of this script, and so may hold results that lack a field."""
    rows = []
    for file in sorted(folder.glob("*.json")):
        rows += (own := json.loads(file.read_text()))
        if missing := {name for row in own for name in FIELDS - row.keys()}:
            raise SystemExit(f"{file} lacks {', '.join(sorted(missing))}. Run that case again, or delete the file.")
    if not rows:
        raise SystemExit(f"{folder} has no results to write into the docs.")
    return rows


def publish(rows: Rows) -> None:
    page = DOCS / "performance.md"
    between = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: f"\n{tables(rows)}\n", page.read_text()))
    chart(rows, DOCS / "performance.png")
