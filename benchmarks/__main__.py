"""Time jaxmlr beside whichever peers are installed, on JAX's default device."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks import environment, report
from benchmarks.case import Case, Probe
from benchmarks.compare import compare, judged, tolerance
from benchmarks.libraries import on_gpu
from benchmarks.measure import Row, measure_case
from benchmarks.suites import SUITES


def main(argv: Sequence[str] | None = None) -> Row:
    options = _parse(argv)
    results: Row = {"environment": environment.describe(), "scale": options.scale, "cases": [], "probes": []}
    print(*(f"- {name}: {value}" for name, value in results["environment"].items()), sep="\n")
    for suite in options.suites or [name for name in SUITES if name != "sweep"]:
        for item in SUITES[suite](on_gpu()):
            if options.only not in item.title:
                continue
            item = item.scaled(options.scale)
            if isinstance(item, Probe):
                results["probes"].append({"suite": suite, **_run_probe(item)})
            else:
                results["cases"].append({"suite": suite, **_run_case(item, options.ours_only)})
            if options.json:  # after every case, so that an interrupted run keeps what it measured
                options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(*report.summaries(results), sep="\n")
    return results


def _run_case(case: Case, ours_only: bool) -> Row:
    print(report.contender_header(case.title), flush=True)
    rows = []
    for row in measure_case(case, ours_only):
        rows.append(judged(row, case.spec))
        print(report.contender_line(rows[-1]), flush=True)
    comparisons = [compare(rows, target) for target in case.targets] if rows else []
    for comparison in comparisons:
        if comparison["rival"]:
            print(report.comparison_line(comparison), flush=True)
    return {"title": case.title, "tolerance": tolerance(case.spec), "rows": rows, "comparisons": comparisons}


def _run_probe(probe: Probe) -> Row:
    result = {"title": probe.title, "facts": probe.run(probe.scale)}
    print(report.facts_line(result), flush=True)
    return result


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)}; by default all but sweep")
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="run the cases whose full-size titles have it")
    parser.add_argument("--ours-only", action="store_true", help="leave out the peers")
    parser.add_argument("--scale", type=float, default=1.0, metavar="F", help="multiply each long axis by F")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite is called {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if not options.scale > 0:
        parser.error("--scale must be positive")
    return options


if __name__ == "__main__":
    main()
