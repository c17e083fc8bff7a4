import xml.etree.ElementTree as ET

import pytest

from kernwatch import paths
from kernwatch.analysis.roofline import moves
from kernwatch.formats.suites import suite_problems
from kernwatch.history.runs import Scope, find_runs, list_runs
from kernwatch.history.trends import load_roofline
from kernwatch.model.device import Peak
from kernwatch.model.selection import Selection
from kernwatch.report.roofline import lay_out, roofline_figure
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run, sha

MATVEC = "gemm-1x4096x4096-nt-f16-f32-f16"
OLD_CSV = """index,tag,name,M,N,K,dtype,tA,tB,mean_microseconds,arithmetic_intensity,tflops,ok
0,square,gemm_1000_1000_1000_{dtype}_tB,1000,1000,1000,{dtype},N,T,{time},333.3,{tflops},True
"""


def roofline_of(db, *runs, commit="latest", **filters):
    store = Store(db)
    ingest(store, runs)
    chosen = find_runs(list_runs(store, Scope()), commit)
    return load_roofline(store, chosen, Selection.parse(**filters))


def texts_of(svg):
    return [node.text for node in ET.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def old_csv(path, dtype="f16", time=100):
    path.parent.mkdir(exist_ok=True)
    path.write_text(OLD_CSV.format(dtype=dtype, time=time, tflops=2000 / time))
    return path


def test_each_kernel_is_held_to_the_limit_of_its_own_type(db):
    results = [result(gemm(4000), 1000), result(gemm(4000, "f32"), 1000), result(MATVEC, 20)]
    points = roofline_of(db, run("a", results, device="MI300X")).points.set_index("problem")
    half, single, matvec = (points.loc[row.problem] for row in results)
    assert half.intensity == pytest.approx(4000 / 3)
    assert (half.bound, half.share) == ("compute", pytest.approx(128 / 1307.4))
    assert single.share == pytest.approx(128 / 163.4)
    assert half.gain_us == pytest.approx(1000 - 128e3 / 654)
    least_us = (4096 * 4096 + 2 * 4096) * 2 / 5.3e6
    assert (matvec.bound, matvec.share) == ("memory", pytest.approx(least_us / 20))


def test_repeats_count_once_and_doubted_times_not_at_all(db):
    bad = [result(gemm(8), suspect="too fast"), result(gemm(16), status="wrong")]
    runs = [run("a", [result(gemm(64), time)], day) for day, time in enumerate((10, 90, 11), 1)]
    roofline = roofline_of(db, *runs, run("a", bad, 4))
    assert roofline.points["time_us"].tolist() == [11]
    assert roofline.left_out == 2


def test_a_measured_ceiling_is_labelled_and_no_filter_or_later_run_moves_it(db):
    results = [result(gemm(1000), 100), result(gemm(1000), 400, backend="torch")]
    first = run("a", results, peaks=[Peak("f16", 10, 500, "measured")])
    later = run("b", results, 2, peaks=[Peak("f16", 99, 900, "measured")])
    roofline = roofline_of(db, first, later, commit=sha("a"), backend=["torch"])
    picture = lay_out(roofline, "here")
    assert [roof.label for roof in picture.roofs] == ["f16 measured 20.0"]
    assert "measured" in picture.subtitle
    assert roofline.median_shares == {"torch": pytest.approx(0.25)}


def test_types_with_one_peak_share_a_line_and_each_point_has_its_types_colour(db):
    results = [result(gemm(1000, dtype)) for dtype in ("f16", "bf16", "f32")]
    picture = lay_out(roofline_of(db, run("a", results, device="MI300X")), "here")
    assert [roof.label for roof in picture.roofs] == ["f16, bf16 peak 1,307", "f32 peak 163"]
    assert picture.roofs[1].ridge == pytest.approx(163.4 / 5.3)
    colours = {group.label: group.mark.colour for group in picture.groups}
    assert colours["iree f32"] == picture.roofs[1].colour != colours["iree f16"]


def test_arrows_lead_from_the_base_and_only_for_real_moves(db):
    before = run("a", [result(gemm(1000), 100), result(gemm(500), 100)])
    after = run("b", [result(gemm(1000), 200), result(gemm(500), 101)], 2)
    head, base = roofline_of(db, before, after), roofline_of(db, commit=sha("a"))
    figure = roofline_figure(lay_out(head, ""), moves(base.points, head.points, 1.05))
    assert figure.data[-1].name == "got slower"
    assert list(figure.data[-1].y[:-1]) == [20, 10]


def test_the_store_is_drawn_in_every_format(cli, db, tmp_path):
    ingest(Store(db), [run("a", [result(gemm(1000))], device="MI300X")])
    for suffix in ("png", "svg", "html"):
        assert "Drew 1 kernel" in cli("roofline", "--plot", tmp_path / f"out.{suffix}").err
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert {"f16 peak 1,307", "f16 achievable 654"} <= set(texts_of(tmp_path / "out.svg"))
    page = (tmp_path / "out.html").read_text()
    assert gemm(1000) in page
    assert 'src="http' not in page.partition("plotly.js v")[0]


def test_a_device_without_a_peak_is_drawn_with_its_name_as_typed(cli, db, tmp_path):
    ingest(Store(db), [run("a", [result(gemm(1000), backend="_$x^$")], device="<b>$1$")])
    assert "No ceiling for f16" in cli("roofline", "--plot", tmp_path / "out.svg").err
    assert {"Roofline of <b>$1$: f16", "_$x^$"} <= set(texts_of(tmp_path / "out.svg"))


def test_files_are_drawn_without_a_store(cli, db, tmp_path):
    files = [old_csv(tmp_path / f"iree_{dtype}.csv", dtype) for dtype in ("f16", "f32")]
    out = tmp_path / "out.svg"
    arguments = ("roofline", ",".join(map(str, files)), "--device", "MI300X", "--plot", out)
    assert "Drew 2 kernels" in cli(*arguments).err
    cli(*arguments, "--dtype", "f32")
    assert [text for text in texts_of(out) if " peak " in text] == ["f32 peak 163"]
    assert not db.exists()


def test_two_files_of_the_same_kernels_stay_apart(cli, tmp_path):
    files = [old_csv(tmp_path / day / "iree_gemm.csv", time=t) for day, t in (("a", 50), ("b", 80))]
    assert "Drew 2 kernels" in cli("roofline", *files, "--plot", tmp_path / "out.svg").err
    assert {"a/iree_gemm.csv", "b/iree_gemm.csv"} <= set(texts_of(tmp_path / "out.svg"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plot", "out.jpg"], ".png, .svg or .html"),
        (["--plot", "nowhere/out.png"], "no folder"),
        (["--plot", "out.png"], "Choose one with --device"),
        (["--plot", "out.png", "--device", "A", "--op", "conv"], "Nothing to draw"),
        (["--plot", "out.png", "missing.csv"], "missing.csv"),
        (["--plot", "out.png", "a.csv", "--commit", "abcd"], "Leave it out"),
    ],
)
def test_bad_input_is_explained(cli, db, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    ingest(Store(db), [run("a", [result(gemm(64))], id=name, device=name) for name in "AB"])
    assert message in cli("roofline", *arguments, status=2).err
    assert not list(tmp_path.glob("out.*"))


def test_memory_limits_a_type_that_the_device_has_no_peak_for(cli, db, tmp_path):
    problem = next(p for p in suite_problems(["scaled"]) if p.dtype == "f4E2M1FN")
    ingest(Store(db), [run("a", [result(problem.id)], device="H200")])
    assert "H200 has no peak for it" in cli("roofline", "--plot", tmp_path / "out.svg").err
    assert "memory 4.80 TB/s" in texts_of(tmp_path / "out.svg")


def test_a_run_file_is_not_drawn_for_another_device(cli, tmp_path):
    file = paths.DATA / "sample" / "h100-sxm-iree-3.1.0.jsonl.gz"
    arguments = "roofline", file, "--plot", tmp_path / "out.svg"
    assert "of H100-SXM, not MI300X" in cli(*arguments, "--device", "MI300X", status=2).err
    assert "Drew" in cli(*arguments, "--device", "h100-sxm").err
