"""A regression passes the gate only where, and as far as, somebody accepted it."""

from dataclasses import replace

import pytest

from kernwatch.alerts.listing import list_alerts, set_triage
from kernwatch.history.runs import Scope
from kernwatch.model.metric import BUILT_IN_METRICS
from kernwatch.model.selection import Selection
from kernwatch.report.documents import comparison_document
from kernwatch.report.links import page_path
from kernwatch.report.markdown import comparison_markdown
from kernwatch.report.offline import offline_html
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.web.api import QUESTIONS
from kernwatch.web.view import View
from kernwatch.workflows.compare import compare_commits
from made_up import sha
from nights import kernels, night
from team_project import TeamRepository, configure
from web.test_pages import Visit

SETTINGS = Settings()
SOME = kernels(20)
LARGE = {kernel.problem for kernel in SOME if kernel.large}
SMALL = SOME[8]
BASE = "c6"


def made(day, ratio=1, fields=None, parent=None, **header):
    """A night whose code follows its speed. `ratio` is that of the large kernels, or a function."""
    factor = ratio if callable(ratio) else lambda kernel: ratio if kernel.large else 1

    def values(kernel):
        return {"code_hash": f"{kernel}{factor(kernel)}"} | (fields(kernel) if fields else {})

    line = [f"c{before}" for before in range(parent or day - 1, 0, -1)]
    return night(day, factor, values, **{"of": SOME, "ancestors": line} | header)


def add(store, days, ratio=1, fields=None, **header):
    ingest(store, [made(day, ratio, fields, **header) for day in days])


def propose(store, fork, ratio, fields=None, **header):
    data = made(27, ratio, fields, fork, commit="pr", branch="topic", **header)
    line = data.run.revision.ancestors
    revision = replace(data.run.revision, pull_request=7, base_line=line)
    ingest(store, [replace(data, run=replace(data.run, revision=revision))])


def open_alerts(store, **scope):
    found = list_alerts(store, Scope(**scope), settings=SETTINGS)
    return [alert for alert in found if alert.kind not in ("stale", "improvement")]


def decide(store, state="accepted", note="for accuracy", **scope):
    (alert,) = open_alerts(store, **scope)
    return set_triage(store, alert.id, state, note, settings=SETTINGS)


def compare(store, head, base=BASE, metric="time_us", settings=SETTINGS):
    sides = base and sha(base), sha(head)
    return compare_commits(store, Scope(), Selection(), *sides, settings=settings, metric=metric)


def standings(comparison):
    return comparison.rows["standing"].value_counts().to_dict()


@pytest.fixture
def store(db):
    add(own := Store(db), range(1, 9))
    return own


@pytest.fixture
def accepted(store):
    """30% on the ninth night, accepted on the twelfth."""
    add(store, range(9, 13), 1.3)
    return decide(store)


def listed(comparison):
    return [(own.standing, own.alert, own.kernel_count, own.also) for own in comparison.standings]


def test_a_regression_is_known_until_it_is_accepted_and_again_once_reopened(store, cli):
    add(store, range(9, 13), 1.3)
    (alert,) = open_alerts(store)
    for state in ("acknowledged", "accepted", "open", "false_alarm", "fixed"):
        set_triage(store, alert.id, state, f"it is {state}", settings=SETTINGS)
        passes = state == "accepted"
        sides = sha(BASE), sha("c12"), "--fail-on-regression", "--format", "json"
        record = cli("compare", *sides, status=int(not passes)).json()
        assert (record["gate"], record["regression"]) == (
            ("regression", "passed")[passes],
            not passes,
        )
        said = {(row["problem"] in LARGE, row["alert"], row["decision"]) for row in record["rows"]}
        assert said == {(True, alert.id, state), (False, None, None)}
        (standing,) = record["standings"]
        assert standing["standing"] == ("known", "accepted")[passes]
        assert (standing["kernel_count"], standing["note"]) == (len(LARGE), f"it is {state}")


def test_every_format_lists_an_accepted_regression_with_its_note_as_text(store, cli):
    add(store, range(9, 13), 1.3)
    alert = decide(store, note="ask @team <b>now</b> \x1b[2J")
    texts = {
        name: cli("compare", sha(BASE), sha("c12"), "--format", name).out
        for name in ("table", "markdown", "html")
    }
    sides = {"base": [sha(BASE)], "head": [sha("c12")]}
    texts["page"] = Visit(page_path("compare", sides)).text
    assert cli("comment", sha(BASE), sha("c12"), "--dry-run").out == texts["markdown"]
    served = QUESTIONS["compare"].answer(View("compare", store, sides, SETTINGS))
    assert served == cli("compare", sha(BASE), sha("c12"), "--format", "json").json()
    assert "\x1b" not in texts["table"] + texts["markdown"] + texts["html"]
    for text in texts.values():
        assert "Passes with 5 accepted regressions" in text and "Accepted: 5 kernels" in text
        assert alert.id in text and "No regression" not in text
    assert "ask @team <b>now</b>" in texts["table"]
    assert "@team" not in texts["markdown"] and "<b>now" not in texts["markdown"] + texts["html"]


def test_a_level_that_was_accepted_after_one_night_holds_for_later_ones(store):
    add(store, [9], 1.3)
    decide(store)
    add(store, range(10, 14), 1.3)
    assert {compare(store, f"c{day}").gate for day in (9, 11, 13)} == {"passed"}


@pytest.mark.parametrize(("ratio", "gate"), [(1.3, "passed"), (1.39, "regression")])
def test_a_pull_request_passes_against_an_old_base_only_up_to_the_level(
    store, accepted, ratio, gate
):
    propose(store, 12, ratio)
    found = compare(store, "pr")
    assert found.gate == gate
    if gate == "regression":
        assert standings(found) == {"new": 5} and found.rows["alert"].isna().all()
        assert f"worse than in alert [`{accepted.id}`]" in comparison_markdown(found)


def test_what_the_base_already_has_excuses_nothing(store, accepted):
    propose(store, 12, 1.3 * 1.1)
    for base in (None, "c10"):
        found = compare(store, "pr", base)
        assert (found.gate, standings(found), found.standings) == ("regression", {"new": 5}, [])


def test_a_pull_request_from_before_the_accepted_commit_is_not_excused(store, accepted):
    propose(store, 8, 1.3)
    assert standings(compare(store, "pr")) == {"new": 5}


def test_a_further_slowdown_fails_until_it_is_accepted_too(store, accepted):
    add(store, range(13, 17), 1.3 * 1.15)
    found, (second,) = compare(store, "c16"), open_alerts(store)
    assert found.has_regression and set(found.rows["alert"].dropna()) == {second.id}
    assert listed(found) == [("known", second.id, 5, False), ("known", accepted.id, 5, True)]
    markdown, html = comparison_markdown(found), offline_html(comparison_document(found))
    assert f"also in alert [`{accepted.id}`]" in markdown and "Known and open: 5 kernels" in html
    assert "for accuracy" in markdown and "for accuracy" in html and "Also in: IREE" in html
    assert listed(compare(store, "c16", "c11")) == [("known", second.id, 5, False)]
    assert compare(store, "c12").gate == "passed"
    decide(store)
    assert standings(compare(store, "c16")) == {"accepted": 5}
    propose(store, 16, 1.3 * 1.15 * 1.1)
    assert standings(compare(store, "pr")) == {"new": 5}


def test_accepting_a_step_does_not_accept_the_one_before_it(store):
    add(store, range(9, 13), 1.15)
    add(store, range(13, 17), 1.15 * 1.3)
    first, second = sorted(open_alerts(store), key=lambda alert: alert.date)
    set_triage(store, second.id, "accepted", settings=SETTINGS)
    assert set(compare(store, "c16").rows["alert"].dropna()) == {first.id}
    assert [compare(store, "c16", base).gate for base in (BASE, "c11")] == ["regression", "passed"]


def test_an_earlier_improvement_leaves_no_room_above_the_accepted_level(store):
    add(store, range(9, 14), 0.8)
    add(store, range(14, 18), 0.8 * 1.4)
    decide(store)
    propose(store, 17, 1.3)
    assert [compare(store, head).gate for head in ("c17", "pr")] == ["passed", "regression"]


def test_a_slowdown_that_was_undone_is_not_accepted_a_second_time(store, accepted):
    add(store, range(13, 18))
    propose(store, 17, 1.3)
    assert [compare(store, head).gate for head in ("c12", "pr")] == ["passed", "regression"]


def test_an_accepted_drift_leaves_no_room_for_a_pull_request_from_its_middle(store):
    ingest(store, [made(day, 1.025 ** min(day - 8, 12)) for day in range(9, 26)])
    for alert in open_alerts(store):
        set_triage(store, alert.id, "accepted", settings=SETTINGS)
    propose(store, 12, 1.025**12)
    assert [compare(store, head).gate for head in ("c25", "pr")] == ["passed", "regression"]


def test_a_kernel_that_was_not_in_the_alert_is_not_accepted(store, accepted):
    def slower(kernel):
        return 1.3 if kernel.large or kernel == SMALL else 1

    propose(store, 12, slower)
    found = compare(store, "pr")
    assert (
        standings(found) == {"accepted": 5, "new": 1} and found.rows["problem"][0] == SMALL.problem
    )
    assert found.headline == "Regression: 1 kernel slower; 5 accepted regressions"
    assert sorted(own.kernel_count for own in found.findings) == [1, 5]


def test_a_decision_on_one_device_says_nothing_of_another(store, accepted):
    for day in range(1, 13):
        add(store, [day], 1.3 if day > 8 else 1, device="Other", id=f"other-{day}")
    rows = compare(store, "c12").rows.dropna(subset="standing")
    assert set(zip(rows["device"] == "Other", rows["standing"], strict=True)) == {
        (True, "known"),
        (False, "accepted"),
    }


def release(store, fork, ratio):
    for day in range(20, 24):
        line = [*(f"r{n}" for n in range(day - 1, 19, -1)), *(f"c{n}" for n in range(fork, 0, -1))]
        add(store, [day], ratio, commit=f"r{day}", branch="release", ancestors=line)


def test_a_release_inherits_the_decisions_about_its_commits(store, accepted):
    release(store, 11, 1.3)
    found = compare(store, "r23")
    assert (found.gate, [own.alert for own in found.standings]) == ("passed", [accepted.id])


def test_a_release_that_forked_earlier_needs_a_decision_of_its_own(store, accepted):
    release(store, 8, 1.3)
    assert standings(compare(store, "r23")) == {"known": 5}
    decide(store, branch="release")
    assert compare(store, "r23").gate == "passed"


def test_a_decision_on_a_release_does_not_pass_main(store):
    add(store, range(9, 13), 1.3)
    release(store, 11, 1.3)
    (of_main,), (own,) = open_alerts(store), open_alerts(store, branch="release")
    assert [compare(store, head).caveats for head in ("r23", "c12")] == [
        [f"Accepting {of_main.id} also counts on main. For release alone, accept {own.id}."],
        [],
    ]
    decide(store, branch="release")
    assert [compare(store, head).gate for head in ("r23", "c12")] == ["passed", "regression"]


@pytest.mark.parametrize("kind", ["measured", "imported"])
def test_a_device_that_the_release_never_ran_on_is_named(store, cli, kind):
    release(store, 8, 1)
    sides = "compare", sha(BASE), "release", "--fail-on-regression"
    assert "not run" not in cli(*sides).out
    add(store, [6], device="Other", id="other", kind=kind)
    assert cli(*sides).out.startswith("No regression; not run on Other")


def test_a_min_change_that_widens_an_acceptance_is_named(store, accepted):
    wide = Settings(alerts=replace(SETTINGS.alerts, min_changes=(("gemm-*", 0.15),)))
    propose(store, 12, 1.43)
    further, level = (compare(store, head, settings=wide) for head in ("pr", "c12"))
    assert (further.gate, level.gate, level.caveats) == ("passed", "passed", [])
    assert further.caveats[0].startswith("The setting min_change = 0.15 passes 5 kernels at up to")


def test_a_verdict_on_a_branch_says_first_that_its_tip_has_no_run(cli, db, monkeypatch, tmp_path):
    repo = TeamRepository(tmp_path / "repo")
    repo.store_nights(Store(db), range(1, 5))
    repo.git("tag", "v1", repo.line[0])
    configure(monkeypatch, tmp_path, f'repo = "{repo.folder}"')

    def verdict(head="main", style="table"):
        return cli("compare", "v1", head, "--fail-on-regression", "--format", style).out

    sides = f"main ({repo.line[-1][:12]}) against ", f"v1 ({repo.line[0][:12]})"
    assert verdict().startswith("No regression") and "".join(sides) in verdict()
    assert "base ".join(sides) in verdict(style="markdown")
    repo.land("One", "Two")
    lead = "The tip of main is not checked: 2 newer commits since its latest run. At that run: no"
    starts = {"table": "", "markdown": "### ", "json": '"verdict": "', "html": 'unknown"><h1>'}
    assert [name for name, own in starts.items() if own + lead not in verdict(style=name)] == []
    assert verdict(repo.line[-3]).startswith("No regression")
    cli("compare", "v1", repo.line[-1], "--fail-on-regression", status=2)

    repo.git("clone", "--quiet", "--depth=1", "-b", "main", f"file://{repo.folder}", "../shallow")
    configure(monkeypatch, tmp_path, f'repo = "{tmp_path / "shallow"}"')
    assert cli("compare", repo.line[0], "main").out.startswith("The tip of main is not checked")
    repo.git("update-ref", "refs/heads/main", repo.line[1])
    configure(monkeypatch, tmp_path, f'repo = "{repo.folder}"')
    assert verdict().startswith("No regression")


def failing(status):
    return lambda kernel: {"status": status, "reason": "no"} if kernel == SMALL else {}


@pytest.mark.parametrize(("status", "gate"), [("build_failed", "passed"), ("wrong", "regression")])
def test_an_accepted_failure_passes_only_as_that_failure(store, status, gate):
    add(store, range(9, 12), 1, failing("build_failed"))
    assert standings(compare(store, "c11")) == {"known": 1}
    decide(store)
    propose(store, 11, 1, failing(status))
    assert [compare(store, head).gate for head in ("c11", "pr")] == ["passed", gate]


def test_an_accepted_slowdown_is_no_accepted_failure(store, accepted):
    propose(store, 12, 1.3, lambda kernel: {"status": "run_failed"} if kernel.large else {})
    assert standings(compare(store, "pr")) == {"new": 5}


def test_each_metric_has_its_own_decision_and_level(db):
    def sized(size):
        return lambda kernel: {"metrics": {"binary_bytes": size if kernel.large else 10_000}}

    store, header = Store(db), {"metrics": list(BUILT_IN_METRICS)}
    gated = Settings(alerts=replace(SETTINGS.alerts, gate_metrics=("binary_bytes",)))
    add(store, range(1, 9), 1, sized(10_000), **header)
    add(store, range(9, 13), 1.3, sized(15_000), **header)
    by_metric = {alert.metric: alert.id for alert in open_alerts(store)}

    def gates(head):
        options = {}, {"metric": "binary_bytes"}, {"settings": gated}
        return [compare(store, head, **own).gate == "passed" for own in options]

    set_triage(store, by_metric["time_us"], "accepted", settings=SETTINGS)
    assert gates("c12") == [True, False, False]
    set_triage(store, by_metric["binary_bytes"], "accepted", settings=SETTINGS)
    assert gates("c12") == [True, True, True]
    propose(store, 12, 1.3, sized(20_000), **header)
    assert gates("pr") == [True, False, False]


@pytest.mark.parametrize(("spills", "gate"), [(48, "passed"), (400, "regression")])
def test_accepted_code_may_get_no_worse(db, spills, gate):
    def built(count):
        def fields(kernel):
            own = count * kernel.large
            stats = {
                "vgprs": 120,
                "spills": own,
                "scratch_bytes": 4 * own,
                "matrix_instructions": 8,
            }
            return {
                "status": "built",
                "clock": None,
                "codegen": stats,
                "code_hash": f"{kernel}{own}",
            }

        return fields

    store, header = Store(db), {"kind": "built", "device": "gfx942", "target": "gfx942"}
    add(store, range(5, 8), 1, built(0), **header)
    add(store, [8], 1, built(48), **header)
    decide(store)
    propose(store, 8, 1, built(spills), **header)
    assert compare(store, "pr").gate == gate
