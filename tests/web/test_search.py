import pytest

from kernwatch.history.results import search_problems, stored_problems
from kernwatch.model.selection import Selection
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from made_up import gemm, result, run

SMALL, LARGE, BRAIN, TINY = gemm(128), gemm(1280), gemm(128, "bf16"), gemm(16, "f32")


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("search") / "store.duckdb")
    results = [result(problem) for problem in (SMALL, BRAIN, TINY)]
    ingest(store, [run("a", [*results, result(LARGE, backend="torch", tags=["Llama(70b)"])])])
    return stored_problems(store)


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("128", {SMALL, BRAIN}),
        ("GEMM fp16 128", {SMALL}),
        ("128×128", {SMALL, BRAIN}),
        ("16", {TINY}),
        ("llama( torch", {LARGE}),
        (BRAIN, {BRAIN}),
        ("conv .*", set()),
    ],
)
def test_words_match_whole_sizes_and_types(problems, query, found):
    assert set(search_problems(problems, query, Selection())["problem"]) == found


def test_filters_narrow_a_search(problems):
    found = search_problems(problems, "f16", Selection(backend=("torch",)))
    assert found["problem"].tolist() == [LARGE]
