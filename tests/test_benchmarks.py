"""A dry run of the benchmarks: their structure and their errors, never their times."""

import json
from pathlib import Path

import pytest
import sklearn.linear_model

import jaxmlr.sklearn
from benchmarks import chart, probes, report, scripts
from benchmarks.__main__ import main
from benchmarks.case import Case, Target
from benchmarks.compare import compare
from benchmarks.suites import SUITES


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("suite", SUITES)
def test_every_case_has_jaxmlr_first_and_the_rivals_that_it_names(suite: str, gpu: bool) -> None:
    for case in (item for item in SUITES[suite](gpu) if isinstance(item, Case)):
        ours, *others = case.job(case.spec).contenders
        assert ours.role == "ours"
        for target in case.targets:
            assert any(other.name.startswith(target.against or "") for other in others), case.title


def test_the_sweep_is_seeded_and_broad() -> None:
    specs, again = ([case.spec for case in SUITES["sweep"](False)] for _ in range(2))
    assert specs == again and len(set(specs)) >= 30
    for trait in ("intercept", "weighted", "singular", "condition", "dtype", "host"):
        assert len({getattr(spec, trait) for spec in specs}) > 1


def test_the_ratio_is_to_the_fastest_accurate_peer() -> None:
    table = [("ours", 1, True), ("baseline", 2, True), ("peer", 3, False), ("peer", 4, True), ("peer", 5, True)]
    rows = [{"name": f"{role} {s}", "role": role, "seconds": s, "accurate": good} for role, s, good in table]
    assert compare(rows, Target(2)) == {"rival": "peer 4", "ratio": 4, "target": 2}
    assert compare(rows, Target(against="baseline"))["ratio"] == 2
    assert compare(rows[:1], Target())["ratio"] is None


@pytest.mark.slow
def test_a_run_gives_json_a_summary_and_a_chart(tmp_path: Path) -> None:
    path = tmp_path / "results.json"
    main(["fit", "--only", "centred tall", "--scale", "0.002", "--json", str(path)])
    results = json.loads(path.read_text())
    (case,) = results["cases"]
    assert all(row["accurate"] for row in case["rows"] if row["role"] != "baseline")
    assert case["comparisons"][0]["rival"] and "jax" in results["environment"]["versions"]
    assert case["title"] in "".join(report.summaries(results))
    chart.main([str(path), str(tmp_path / "chart.svg"), "--case", "tall"])
    assert "<svg" in (tmp_path / "chart.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("only", ["e_mlr with gradient", "missing outputs", "ridge selection, n > d"])
def test_jaxmlr_agrees_with_the_references(only: str) -> None:
    cases = main(["--only", only, "--scale", "0.002", "--ours-only"])["cases"]
    assert cases and all(case["rows"][0]["accurate"] for case in cases), cases


@pytest.mark.slow
@pytest.mark.parametrize("script", scripts.SCRIPTS[:-1])
def test_a_script_has_scikit_learn_s_answer(script) -> None:
    assert script(jaxmlr.sklearn) == pytest.approx(script(sklearn.linear_model), abs=1e-9)


@pytest.mark.slow
def test_a_sharded_fit_exchanges_the_same_bytes_for_any_length() -> None:
    short, long = (size for name, size in probes.exchanged_bytes(0.02).items() if name.startswith("bytes"))
    assert 0 < short == long
