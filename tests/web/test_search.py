import re
import shlex
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from kernwatch.history.search import load_index, search_problems
from kernwatch.model.selection import Selection
from kernwatch.model.workload import Call, Workload
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.workloads import add_workloads
from made_up import gemm, result, run
from web.test_pages import Visit, words

SMALL, LARGE, BRAIN, TINY = gemm(128), gemm(1280), gemm(128, "bf16"), gemm(16, "f32")
SQUARE, NEAR = gemm(4096), gemm(14096)
UP = "gemm-8192x14336x4096-nt-bf16-f32-bf16"
DOWN = "gemm-8192x4096x14336-nt-bf16-f32-bf16"
VOCABULARY = "gemm-8x128256x4096-nt-bf16-f32-bf16"
SKINNY = "gemm-1280x1x8192-tn-f16-f32-f16"
BATCHED = "gemm-b12-512x64x384-nn-f16-f32-f16"
FP8 = "scaled_gemm-1024x7168x2048-block-f8E4M3FNUZ-bf16"
CONV = "conv-2x56x56x64-3x3x256-s1p1-nchw-f16-f16"
WGRAD = "conv_backward_weights-32x28x28x96-1x1x96-s2p0-nchw-f32-f32"
ATTENTION = "attention-b2-h32x8-s2048x2048-d72x72-causal-bf16"
MOE = "moe-e8top2-32x2880x768-even-bf16"
TAGS = {
    **{problem: [] for problem in (SMALL, BRAIN, TINY, SQUARE, NEAR, VOCABULARY, BATCHED, WGRAD)},
    **{UP: ["llama3-8b"], DOWN: ["llama3-70b"], SKINNY: ["llama70bskinny"], FP8: ["deepseek-v3"]},
    **{CONV: ["resnet50", "sdxl_unet"], ATTENTION: ["gemma3-27b"], MOE: ["mixtral-8x7b"]},
}
GEMMS = {LARGE, MOE, *(problem for problem in TAGS if "gemm-" in problem)}
MIOPEN = "MIOpenDriver convfp16 -n 2 -c 64 -H 56 -W 56 -k 256 -y 3 -x 3 -p 1 -q 1 -F 1 -t 1"
BLAS = "-m 14336 -n 8192 -k 4096 --transposeA T --transposeB N"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("search") / "store.duckdb")
    results = [result(problem, tags=tags) for problem, tags in TAGS.items()]
    ingest(store, [run("a", [*results, result(LARGE, backend="torch", tags=["Whisper(v3)"])])])
    own = Workload(name="chat_bot", time="2025-01-01T00:00:00Z", problems=(Call(TINY, 1),))
    add_workloads(store, [own])
    return store


@pytest.fixture(scope="module")
def search(store):
    index = load_index(store)
    return lambda query, **selection: search_problems(index, query, Selection(**selection))


def ids(found):
    return found.rows["problem"].tolist()


# Spellings of one thing, parted by |, and all that they find.
SPELLINGS = {
    "convolution|Convolutions|conv2d|conv 2D|the conv kernels|convol": {CONV, WGRAD},
    "wgrad|conv bwd|backward conv|1x1 conv|conv stride 2|conv batch=32": {WGRAD},
    "conv fwd|3x3|2x64x56x56|256x64x3x3|conv K=256|layout=nchw half": {CONV},
    "gemm|matmul|MatMuls|matrix multiplication|op=gemm": GEMMS,
    "bmm|batched matmul|batch 12|b12|12x512x64x384": {BATCHED},
    "gemv|N=1|tn|skinny": {SKINNY},
    "sdpa|FlashAttention|gqa|causal 2048|seq_len=2k|heads 32|h32x8|2x32x2048x72": {ATTENTION},
    "mixture of experts|MoE top 2|Mixtral 8x7B|mistralai/Mixtral-8x7B-Instruct-v0.1": {MOE},
    "fp8|float8|e4m3|torch.float8_e4m3fnuz|f8_r|dtype=fp8|DeepSeek V3|deepseekv3": {FP8},
    "GEMM fp16 128|128 half|float 16 128|torch.float16, 128": {SMALL},
    "16|sgemm|fp32 gemm|chat bot|ChatBot": {TINY},
    "128|128×128|128,128,128": {SMALL, BRAIN},
    "4096|4,096|4 096|4\u202f096|4.096|4_096|4k|４０９６": {SQUARE, UP, DOWN, VOCABULARY},  # noqa: RUF001
    "4096 x 4096|4,096 × 4,096|4096*4096|4096 by 4096|4Kx4K|(4096, 4096)|4096,4096": {SQUARE},
    'M=4096|m = 4,096|m: 4096|-m 4096|M4096_N4096_K4096|{"M": 4096}|gemm-4096x': {SQUARE},
    "14336x4096|N=14336 K=4096": {UP},
    "4096x14336|Llama 3 70B|llama3_70b|Llama-3.1-70B|meta-llama/Meta-Llama-3-70B": {DOWN},
    "128,256|llama3-8b-decode|Llama 3 8B decode|llama 8": {VOCABULARY},
    "llama 70b|Llama70B|llama-70b": {DOWN, SKINNY},
    "ResNet-50|resnet 50|https://hub.example/org/resnet-50|SDXL|Stable Diffusion XL|unet": {CONV},
    "whisper( torch|Whisper v3": {LARGE},
    "409|096x|conv 128|llama 7b|int8|m=409|conv3d": set(),
}


@pytest.mark.parametrize("spellings", SPELLINGS, ids=lambda own: own.partition("|")[0])
def test_each_spelling_finds_the_same_problems(search, spellings):
    for query in spellings.split("|"):
        assert set(ids(search(query))) == SPELLINGS[spellings], query


@pytest.mark.parametrize(
    ("query", "first"),
    [("4096", SQUARE), ("4096 14336", DOWN), ("14336, 4096", UP), ("convolution", CONV)],
)
def test_the_best_match_is_first(search, query, first):
    assert len(found := ids(search(query))) > 1 and found[0] == first


def test_a_familys_other_ops_come_last(search):
    assert ids(search("matmul"))[-2:] == [FP8, MOE]


@pytest.mark.parametrize(
    ("pasted", "problem"),
    [
        (MIOPEN, CONV),
        (f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/{MIOPEN}", CONV),
        (MIOPEN.replace(" -k", " \\ -k"), CONV),
        (f"$ hipblaslt-bench {BLAS} --precision bf16_r", UP),
        (f"./rocblas-bench -f gemm_ex {BLAS} -r bf16_r --compute_type f32_r", UP),
        (BRAIN, BRAIN),
        (f"IREE `{FP8}`: 1 kernel, 2.43× slower", FP8),
        (f"kernwatch collect --problem={CONV} --backend iree", CONV),
        (f"<https://perf.example/kernel?device=MI300X&problem={UP}&backend=iree|slower>", UP),
    ],
)
def test_pasted_text_finds_its_own_problem(search, pasted, problem):
    found = search(pasted)
    assert (ids(found), found.missing) == ([problem], [])


def test_a_command_of_several_directions_names_those_that_are_not_stored(search):
    found = search(MIOPEN.replace("-F 1", "-F 3"))
    assert (ids(found), found.missing) == ([CONV], [CONV.replace("conv", "conv_backward_data")])


def test_filters_narrow_a_search(search):
    found = search("f16 1280", backend=("torch",))
    assert (ids(found), found.filtered) == ([LARGE], 1)


@pytest.mark.parametrize(
    "query", ["9" * 5000, "1," * 3000, "a-" * 3000, "( .* [", "=", "m=", "²x³"]
)
def test_odd_text_is_not_read_as_a_size_or_a_pattern(search, query):
    found = search(query)
    assert len(found.rows) == (0 if found.unknown or found.retries else len(TAGS) + 1)


@pytest.fixture
def visit(store, monkeypatch):
    monkeypatch.setenv("KERNWATCH_DB", str(store.path))
    return lambda query, more="": Visit(f"kernel?q={quote(query)}{more}")


@pytest.mark.parametrize(
    ("query", "heading", "advice"),
    [
        ("gemm 4097", "No problem has “4097”", f"Try gemm ({len(GEMMS)} problems)"),
        ("convolutoin 3x3", "No problem has “convolutoin”", "Try convolution 3x3 (1 problem)"),
        ("7168x1024", "No problem has “7168x1024”", "Try 7168 1024 (1 problem)"),
        ("fp8 conv", "No problem has all these words", "conv (2 problems) or fp8 (1 problem)"),
        ("<b>x", "No problem has “<b>x”", ""),
        ("MIOpenDriver conv -n <i>", "This command names no problem", "not '<i>'"),
        ("rocblas-bench -f axpy -n 8", "This command names no problem", "axpy is not a GEMM"),
    ],
)
def test_the_page_says_why_it_found_nothing(visit, query, heading, advice):
    page = visit(query)
    assert page.heading == heading and advice in page.text


def test_the_page_leads_out_of_filters_that_hide_every_match(visit):
    page = visit("wgrad", "&backend=torch")
    assert page.heading == "The filters hide every match"
    assert page.link("Show 1 problem without") == "./kernel?q=wgrad"


def test_a_link_to_another_page_leads_to_that_page_of_this_dashboard(visit):
    page = visit("https://perf.example/kw/compare?base=a&head=b")
    assert page.link("Open it in Compare") == "./compare?base=a&head=b"


def test_the_command_that_the_page_gives_names_the_pasted_problem(cli, visit):
    page = visit(MIOPEN.replace("convfp16", "convbfp16"))
    assert page.heading == "No run has this problem"
    assert [row.split()[0] for row in page.table("problems")] == [CONV]
    _, _, *flags = shlex.split(words(re.search("<pre.*?</pre>", page.html)[0]))
    assert CONV.replace("f16", "bf16") in cli("problems", *flags).out


def test_typing_and_pasting_in_a_browser(page, serve, store):
    def enter(query, heading):
        page.get_by_label("Find a problem").fill(query)
        page.keyboard.press("Enter")
        expect(page.locator(".kw h1")).to_have_text(heading)

    with serve(store) as site:
        page.goto(f"{site}/kernel")
        enter("matmul 4,096", "4 problems")
        expect(page.locator("td.kw-id").first).to_have_text(SQUARE)
        enter("convolutoin", "No problem has “convolutoin”")
        page.get_by_role("link", name="convolution", exact=True).click()
        expect(page.locator("td.kw-id")).to_have_text([CONV, WGRAD])
        enter(MIOPEN.replace(" -k", " \\\n  -k"), "1 problem")
        expect(page.locator("td.kw-id")).to_have_text([CONV])
