"""Markdown tables. `python -m benchmarks.report RESULTS.json` prints the summary of an earlier run."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.measure import Row

_NONE = "–"


def header(*names: str) -> str:
    return f"{_line(*names)}\n{_line(*['---'] * len(names))}"


def contender_header(title: str) -> str:
    return f"\n### {title}\n\n" + header("Contender", "Time", "First call", "Scratch", "Error", "Note")


def contender_line(row: Row) -> str:
    note = row.get("failure") or row["note"]
    return _line(row["name"], _time(row), _time(row, "first_seconds"), _scratch(row), _error(row), note)


def comparison_line(comparison: Row) -> str:
    return f"\nAgainst {comparison['rival']}: {_ratio(comparison['ratio'])}; target: {_target(comparison)}"


def facts_line(probe: Row) -> str:
    return f"\n**{probe['title']}.** " + "; ".join(f"{name}: {value}" for name, value in probe["facts"].items())


def summary(cases: Sequence[Row], worst_first: bool = False) -> str:
    """One line for each target of each case."""
    pairs = [(case, comparison) for case in cases for comparison in case["comparisons"]]
    if worst_first:
        pairs.sort(key=lambda pair: pair[1]["ratio"] or float("inf"))
    names = ("Case", "jaxmlr", "Peer", "Its time", "Ratio", "Target", "Error", "Its error", "First call", "Scratch")
    return "\n".join([header(*names), *(_summary_line(*pair) for pair in pairs)])


def summaries(results: Row) -> Iterator[str]:
    if results["scale"] != 1:
        yield f"\nSizes were scaled by {results['scale']:g}; the targets are for full size."
    for suite in dict.fromkeys(case["suite"] for case in results["cases"]):
        cases = [case for case in results["cases"] if case["suite"] == suite]
        yield f"\n## Summary: {suite}\n\n{summary(cases, worst_first=suite == 'sweep')}"
    yield from map(facts_line, results["probes"])


def duration(seconds: float) -> str:
    return f"{_digits(seconds)} s" if seconds >= 1 else f"{_digits(seconds * 1e3)} ms"


def _summary_line(case: Row, comparison: Row) -> str:
    ours = case["rows"][0]
    rival = next((row for row in case["rows"][1:] if row["name"] == comparison["rival"]), {})
    speed = (_time(ours), rival.get("name", _NONE), _time(rival), _ratio(comparison["ratio"]), _target(comparison))
    return _line(case["title"], *speed, _error(ours), _error(rival), _time(ours, "first_seconds"), _scratch(ours))


def _line(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _time(row: Row, key: str = "seconds") -> str:
    if key not in row:
        return "failed" if "failure" in row else _NONE
    return duration(row[key])


def _scratch(row: Row) -> str:
    size = row.get("scratch_bytes")
    return _NONE if size is None else f"{_digits(round(size / 2**20, 2))} MiB ({row['meter']})"


def _error(row: Row) -> str:
    if "error" not in row:
        return _NONE
    if row["error"] is None:
        return "not finite"
    return f"{row['error']:.1e}" + ("" if row["accurate"] else " (inaccurate)")


def _ratio(ratio: float | None) -> str:
    return _NONE if ratio is None else f"{_digits(ratio)}×"


def _target(comparison: Row) -> str:
    ratio, target = comparison["ratio"], comparison["target"]
    return _ratio(target) + (" (missed)" if ratio and target and ratio < target else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Print the summary tables of an earlier run.")
    parser.add_argument("results", type=Path)
    print(*summaries(json.loads(parser.parse_args().results.read_text())), sep="\n")
