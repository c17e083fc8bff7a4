"""`--problems` keeps each column, refuses it, or names it."""

import pytest

from made_up import gemm


@pytest.fixture
def listed(cli, write):
    return lambda text, *more, status=0: cli(
        "problems", "--problems", write("p.csv", text), *more, status=status
    )


def test_what_problems_writes_comes_back_whole(cli, listed):
    written = cli("problems", "--format", "csv").out
    again = listed(written, "--format", "csv")
    assert (again.out == written, again.err) == (True, "")
    assert listed(written, "--tag", "square").out == cli("problems", "--tag", "square").out


@pytest.mark.parametrize(
    ("cells", "tags"),
    [
        (',"a, b"', ["a", "b"]),
        ('c,"[""a"", ""c""]"', ["a", "c"]),
        ("[old],[]", ["[old]"]),
        ("'-O3,", ["-O3"]),
        ("de\N{COMBINING ACUTE ACCENT}code\0,", ["décode"]),
    ],
)
def test_tags_come_from_both_columns(cells, tags, listed):
    (problem,) = listed(f"m,n,k,tag,tags\n8,8,8,{cells}\n", "--format", "json").json()
    assert problem["tags"] == tags


def test_what_is_not_read_is_named(listed):
    error = listed(",m,n,k,model,notes,flops,bytes\n0,8,8,8,llama,,7,384\n").err
    assert "not read: column 1, which has no name, model, flops." in error
    error = listed('{"test_gemm": [[8, 8, 8]], "test_copy": [[8, 8]]}').err
    assert "not read: test_copy." in error


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("m,n,k,M\n8,8,8,16\n", "two columns m"),
        (f"problem,op\n{gemm(8)},conv\n", "does not fit the id"),
        ("m,n,k,tags\n8,8,8,[a\n", "tags must be"),
    ],
)
def test_a_column_that_cannot_be_kept_is_refused(text, words, listed):
    assert words in listed(text, status=2).err
