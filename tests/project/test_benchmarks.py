"""The benchmark's arithmetic and reports. Nothing here is timed."""

import shutil
import sys
from types import SimpleNamespace

import pytest

from benchmarks import manual, report
from benchmarks.__main__ import SECTIONS, main, measure
from benchmarks.results import Comparison, Ratio, Run, Section, Timing, merged, ratio
from scripts import pages

TIMINGS = [
    Timing("dense", (1,), {"ours": 1.0, "peer": 2.0, "peer / other": 3.0}),
    Timing("dense", (128,), {"ours": 1.0, "peer": 64.0, "peer / other": 32.0}),
    Timing("sparse", (1,), {"ours": 4.0, "peer": 1.0}),
]
DENSE = Comparison("Dense", "dense", "ours", "peer", must=5, aim=9)


def example_run(machine="a GPU, and libraries"):
    line = Comparison("Layer", "dense", "ours", "peer", must=3).across("Layers", (1, 128))
    ratios = [ratio(c, TIMINGS) for c in (DENSE._replace(headline=True), *line)]
    sparse = ratio(Comparison("Sparse", "sparse", "ours", "peer"), TIMINGS)
    sections = {"dense": Section(ratios, TIMINGS[:2]), "sparse": Section([sparse], TIMINGS[2:])}
    return Run({"Machine": machine}, sections)


@pytest.mark.parametrize(
    ("changes", "mean"),
    [
        ({}, 8),
        ({"only": lambda shape: shape[0] >= 128}, 32),
        ({"work": ("dense", "sparse"), "only": lambda shape: shape == (1,)}, 0.5**0.5),
        ({"rows": 1}, 2),
        ({"peer": ("peer", "ours")}, 1),
    ],
)
def test_a_ratio_is_the_geometric_mean_of_the_peers_best_time_over_ours(changes, mean):
    assert ratio(DENSE._replace(**changes), TIMINGS).mean == pytest.approx(mean)


def test_a_contender_that_lacks_a_shape_has_no_mean():
    timings = [*TIMINGS, Timing("dense", (16,), {"peer": 1.0})]
    assert ratio(DENSE, timings).verdict == "not measured"
    assert ratio(DENSE._replace(rows=1), timings).mean == pytest.approx(2)


@pytest.mark.parametrize(
    ("must", "aim", "measured", "verdict"),
    [
        (1, 2, [0.999], "missed"),
        (1, 2, [1.5], "must met"),
        (1, 2, [2.5], "aim met"),
        (None, 2, [1.5], "below aim"),
        (None, None, [1.5], ""),
        (1, 2, [], "not measured"),
    ],
)
def test_verdicts(must, aim, measured, verdict):
    assert Ratio("", "", must, aim, measured).verdict == verdict


def test_a_failing_section_loses_nothing_else(monkeypatch):
    def failing(budget_s):
        yield TIMINGS[2]
        raise RuntimeError("out of luck\nand more")

    for name, section in {
        "bad": SimpleNamespace(COMPARISONS=(DENSE,), measure=failing),
        "good": SimpleNamespace(COMPARISONS=(DENSE,), measure=lambda _: TIMINGS[:2]),
    }.items():
        monkeypatch.setitem(sys.modules, f"benchmarks.{name}", section)
    run = Run({"Machine": "a GPU"}, {})
    assert [*measure(run, ["bad", "good"], 0)] == ["bad", "good"]
    assert [ratio.verdict for ratio in run.ratios] == ["not measured", "must met"]
    assert len(run.timings) == 3
    assert "**Section bad is incomplete:** RuntimeError: out of luck\n" in report.summary(run)


def test_reports_survive_json():
    run = Run.from_json(example_run().to_json())
    assert run == example_run()
    headlines, others = report.summary(run).split("Other comparisons")
    assert "| Dense | peer | 8.00 | 2.00 to 32.00 | 5 | 9 | must met |" in headlines
    assert "| Layer | peer | 2.00 (must 3: missed) | 32.00 (must 3: must met) |" in headlines
    assert "| Sparse | peer | 0.250 |  |" in others
    assert "| dense | 128 | 1.0 | 64.0 | 32.0 |" in report.details(run)


def test_runs_merge_by_machine_and_a_later_section_replaces_its_like():
    whole, other = example_run(), example_run("another GPU")
    first = Run(whole.setting, {"sparse": whole.sections["sparse"], "dense": Section([], [], "no")})
    again = Run(whole.setting, {"dense": whole.sections["dense"]})
    runs = merged([first, other, again], ["dense", "absent"])
    assert runs == [whole, other]
    assert [*runs[0].sections] == ["dense", "sparse"]


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A copy of the pages that a run rewrites."""
    folder = tmp_path / "docs"
    folder.mkdir()
    shutil.copy(pages.DOCS / "performance.md", folder)
    shutil.copy(pages.DOCS.parent / "README.md", tmp_path)
    monkeypatch.setattr(pages, "DOCS", folder)
    return folder


def recorded():
    return manual.parse(pages.read(pages.DOCS / "performance.md", "ratios"))


def written(*runs):
    """The page's machines by name, after these runs have been merged into it."""
    manual.update(runs)
    return {machine.name: machine for machine in recorded()}


def test_the_readme_has_the_figures_of_the_page():
    figures = pages.read(pages.DOCS.parent / "README.md", "figures")
    assert figures == manual.headlines(recorded())
    for rows in manual.HEADLINES.values():
        assert [row for row in rows if f"| {row.title} | {row.peer} |" not in figures] == []


def test_every_section_has_its_place_in_the_page():
    assert set(manual.HEADINGS) == set(SECTIONS)


def test_the_manual_gets_grids_and_no_targets(docs):
    text = manual.render(written(example_run())["a GPU, and libraries"])
    assert "| Work | Peer | 1 row | 128 rows |" in text
    assert "| Layer | peer | 2.00 | 32.00 |\n" in text
    assert "| Dense | peer | 8.00 | 2.00 to 32.00 |\n" in text
    assert not {"must", "aim", "result"} & {*text.lower().split()}


def test_a_run_replaces_only_what_it_measured(docs):
    before = recorded()
    first = written(example_run())["a GPU, and libraries"]
    slower = Section([Ratio("Dense", "peer", None, None, [0.5])], [])
    failed = Section([], [], "out of luck")
    again = example_run()._replace(sections={"dense": slower, "sparse": failed})
    *others, last = written(again).values()
    assert others == before
    assert "| Dense | peer | 0.500 |" in last.tables["dense"]
    assert last.tables["sparse"] == first.tables["sparse"]


def test_tables_of_another_setting_are_not_mixed(docs):
    written(example_run("a GPU, cuBLASLt 1, PyTorch 1"))
    later = example_run("a GPU, cuBLASLt 1, PyTorch 2")
    del later.sections["sparse"]
    assert [*written(later)["a GPU, cuBLASLt 1"].tables] == ["dense"]


@pytest.mark.parametrize(("measured", "is_shown"), [(1.1, False), (0.9, True)])
def test_a_row_that_repeats_another_is_shown_if_it_is_a_loss(docs, measured, is_shown):
    run = example_run()
    repeat = Ratio("GPU time, untuned bf16 4096³", "torch.mm", None, None, [measured])
    run.sections["dense"].ratios.append(repeat)
    tables = written(run)["a GPU, and libraries"].tables
    assert (repeat.title in tables["dense"]) == is_shown


def test_a_whole_run_leads_the_page_and_gives_the_readme_its_figures(docs):
    before = recorded()
    sections = {"quantised": example_run().sections["dense"]}
    for name, rows in manual.HEADLINES.items():
        sections[name] = Section([Ratio(x.title, x.peer, None, None, [7.0]) for x in rows], [])
    first, *others = written(Run({"Machine": "a new GPU"}, sections)).values()
    assert (first.name, others) == ("a new GPU", before)
    figures = pages.read(docs.parent / "README.md", "figures")
    assert "a new GPU" in figures
    assert "| Host time, `lt.matmul` | nvmath.bindings | 7.00 |\n" in figures
    [plotted] = manual.recorded_ratios(first, "low_level")
    assert plotted.headline and plotted.mean == pytest.approx(7)


def test_the_plot_reads_a_grid_back_from_the_page(docs):
    machine = written(example_run())["a GPU, and libraries"]
    cells = manual.recorded_ratios(machine, "dense")
    assert [(x.title, x.rows, x.by_shape) for x in cells] == [
        ("Layer", 1, [2]),
        ("Layer", 128, [32]),
    ]


def test_saved_results_update_the_manual(docs, tmp_path):
    pytest.importorskip("matplotlib")
    runs = {tmp_path / f"{name}.json": example_run(name) for name in ("one GPU", "another")}
    for path, run in runs.items():
        path.write_text(run.to_json())
    assert main(["--load", *map(str, runs), "--out", str(tmp_path / "out"), "--docs"]) == 0
    assert {"one GPU", "another"} <= {machine.name for machine in recorded()}
    for run in runs.values():
        assert report.summary(run) in (tmp_path / "out/results.md").read_text("utf-8")
    for plot in (tmp_path / "out/results.png", docs / "performance.png"):
        assert plot.read_bytes().startswith(b"\x89PNG")


def test_an_unknown_section_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["dence"])
    assert "no section 'dence'" in capsys.readouterr().err


@pytest.mark.torch
def test_a_contender_cannot_pass_on_anothers_result():
    torch = pytest.importorskip("torch")
    from benchmarks.timing import check

    expected, out = torch.arange(6.0), torch.empty(6)
    check({"right": out.copy_}, expected, expected, 0)
    with pytest.raises(AssertionError, match="idle is off by nan"):
        check({"right": out.copy_, "idle": lambda _: out}, expected, expected, 0.01)


def test_the_readme_has_experts_beside_both_peers_and_tokens_a_second(docs):
    def experts(peer, grid, mean):
        return [Ratio(name, peer, None, None, [mean], grid=grid, rows=16) for name in "QM"]

    skewed = experts("bf16", "Skewed", 9.0)
    sections = {
        "quantised": example_run().sections["dense"],
        "experts": Section([*experts("bf16", report.EXPERTS_GRID, 3.0), *skewed], []),
        "humming": Section(experts("Humming", f"{report.EXPERTS_GRID}, beside it", 0.5), []),
        "generate": Section([], [Timing("Static", (32,), {"ltbind": 50.0, "bf16": 40.0})]),
    }
    for name, rows in manual.HEADLINES.items():
        sections[name] = Section([Ratio(x.title, x.peer, None, None, [7.0]) for x in rows], [])
    written(Run({"Machine": "a new GPU"}, sections))
    figures = pages.read(docs.parent / "README.md", "figures")
    assert "| Q | bf16 | 3.00 |\n| Q | Humming | 0.50 |\n| M | bf16 | 3.00 |\n" in figures
    assert "9.00" not in figures
    assert "| Static | 32 | 20,000 | 25,000 | 0.80 |" in figures
