"""Turns the comparison's results into tables and a chart."""

import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {"chat": "Chat mix", "stream": "One stream", "prefill": "Prefill", "agent": "Agent mix", "arrival": "Gap, ms"}
PEERS = {"headrace": ("llama.cpp", "OpenVINO", "transformers"), "headrace (AVX2)": ("llama.cpp (AVX2)",)}
Rows = list[dict[str, Any]]


def _distinct(rows: Rows, field: str) -> list[Any]:
    return list(dict.fromkeys(row[field] for row in rows))


def _where(rows: Rows, **fields: Any) -> Rows:
    return [row for row in rows if fields.items() <= row.items()]


def _best(rows: Rows, workload: str, *engines: str) -> dict[str, Any] | None:
    found = [row for row in _where(rows, workload=workload) if row["engine"] in engines]
    return (min if workload == "arrival" else max)(found, key=lambda row: row["value"], default=None)


def _lead(rows: Rows, workload: str, engine: str) -> float | None:
    ours, theirs = _best(rows, workload, engine), _best(rows, workload, *PEERS[engine])
    return (ours["value"] / theirs["value"]) ** (-1 if workload == "arrival" else 1) if ours and theirs else None


def _cell(rows: Rows, workload: str, engine: str) -> str:
    if not (row := _best(rows, workload, engine)):
        return ""
    text = f"{row['value']:,.{int(row['value'] < 100)}f}"
    notes = [f"**{lead:.2f}×**"] if engine in PEERS and (lead := _lead(rows, workload, engine)) else []
    notes += [f"{row['share']:.0%}"] if row["share"] and workload != "arrival" else []
    return f"{text} ({', '.join(notes)})" if notes else text


def tables(rows: Rows) -> str:
    lines = []
    for model in _distinct(rows, "model"):
        lines += [f"| {model} | Bits | {' | '.join(TITLES.values())} |", "|---" + "|--:" * (1 + len(TITLES)) + "|"]
        for bits in _distinct(rows, "bits"):
            case = _where(rows, model=model, bits=bits)
            for engine in _distinct(case, "engine"):
                lines.append(f"| {engine} | {bits} | {' | '.join(_cell(case, name, engine) for name in TITLES)} |")
        lines.append("")
    return "\n".join(lines)


def chart(rows: Rows, path: Path) -> None:
    from matplotlib.figure import Figure

    models, widths, workloads = _distinct(rows, "model"), _distinct(rows, "bits"), list(TITLES)[:4]
    figure = Figure(figsize=(5 * len(models), 3.4), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), sharey=True, squeeze=False)[0], models):
        for place, (bits, color) in enumerate(zip(widths, ("#16537e", "#3d8fc4", "#a3cbe5"))):
            leads = [_lead(_where(rows, model=model, bits=bits), name, "headrace") or 0 for name in workloads]
            places = [index + 0.28 * (place - (len(widths) - 1) / 2) for index in range(len(workloads))]
            axes.bar_label(axes.bar(places, leads, 0.26, color=color, label=f"{bits} bits"), fmt="%.1f", fontsize=8)
        axes.axhline(1, color="#c0392b", linewidth=1, label="best peer")
        axes.set_xticks(range(len(workloads)), [TITLES[name] for name in workloads])
        axes.set_title(model)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("headrace ÷ best peer")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def publish(rows: Rows) -> None:
    page = DOCS / "performance.md"
    between = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: f"\n{tables(rows)}\n", page.read_text()))
    chart(rows, DOCS / "performance.png")
