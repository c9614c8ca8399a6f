"""Draw time against error for one case: `python -m benchmarks.chart RESULTS.json OUT.svg`."""

import argparse
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.measure import Row
from benchmarks.report import duration

_COLOURS = {"ours": "#1565c0", "peer": "#546e7a", "baseline": "#c75b12"}
_MARKERS = "osD^vPX<>"


def draw(case: Row, environment: Row) -> Figure:
    rows = sorted(
        (row for row in case["rows"] if row.get("error")), key=lambda row: (row["role"] != "ours", row["seconds"])
    )
    times, errors = [row["seconds"] * 1e3 for row in rows], [row["error"] for row in rows]
    figure = Figure(figsize=(8.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.set(xscale="log", xlim=(min(times) / 1.6, max(times) * 1.6), xlabel="Time (ms)")
    axes.set(yscale="log", ylim=(min(errors) / 4, max(errors) * 4), ylabel="Relative error against float64")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#eceff1")

    for row, time, marker in zip(rows, times, itertools.cycle(_MARKERS)):
        size, label = 130 if row["role"] == "ours" else 50, f"{row['name']}: {duration(row['seconds'])}"
        axes.scatter(time, row["error"], size, _COLOURS[row["role"]], marker=marker, label=label, zorder=3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, labelcolor="markerfacecolor", labelspacing=1)
    machine = f"{environment['cores']} CPU cores" if environment["device"] == "cpu" else environment["device"]
    problem = case["title"][case["title"].index("(") :]
    axes.set_title(f"Least squares at (d, n, m) = {problem} on {machine}\nLower left is better", loc="left", size=11)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path, help="its suffix decides the format")
    parser.add_argument("--case", default="headline tall", metavar="SUBSTRING", help="default: %(default)s")
    options = parser.parse_args(argv)
    results = json.loads(options.results.read_text())
    case = next((case for case in results["cases"] if options.case in case["title"]), None)
    if case is None:
        parser.error(f"no case in {options.results} has {options.case!r} in its title")
    with rc_context({"svg.hashsalt": "jaxmlr"}):  # the same results give the same file
        draw(case, results["environment"]).savefig(options.out, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
