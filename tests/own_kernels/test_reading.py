"""What is read from kernel files and specs without a worker."""

import pytest

from kernel_project import EXAMPLES, elementwise, write
from kernwatch.errors import InputError
from kernwatch.formats.foreign.named import named_problem
from kernwatch.formats.kernel_files import find_kernel_files, read_kernel_file, read_spec
from kernwatch.formats.records import add_problem
from kernwatch.model.problem import ProblemRecord
from kernwatch.ops.files import FileFault, is_of_file, problem_id
from kernwatch.ops.files.signature import read_signature


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["kernels/linear_relu.mlir", "specs/square_tiles.mlir"])
def test_mlir_that_windows_saved_is_the_same(tmp_path, name, encoding):
    text = (EXAMPLES / name).read_text()
    (path := tmp_path / "saved.mlir").write_text(text, encoding, newline="\r\n")
    assert read_kernel_file(path).file.text == read_spec(str(path)).content.decode() == text


def test_a_folder_gives_its_kernels_and_not_their_helpers(tmp_path):
    spec = (EXAMPLES / "specs/square_tiles.mlir").read_text()
    kernels = {"a.py": "SHAPES = []", "b.mlir": elementwise()}
    others = {"b.py": "def inputs(): ...", "util.py": "X = 1", "spec.mlir": spec, "c.txt": ""}
    assert [path.name for path in find_kernel_files([write(tmp_path, kernels | others)])] == [
        *kernels
    ]


def test_two_files_cannot_be_one_op(tmp_path):
    write(tmp_path, {"one/a.py": "SHAPES = []", "two/A.py": "SHAPES = []"})
    with pytest.raises(InputError, match="both the op a"):
        find_kernel_files([tmp_path / "one", tmp_path / "two"])


@pytest.mark.parametrize("taken", ["gemm-8x8x8-nn-f32-f32-f32", named_problem("llama").id])
def test_a_file_never_takes_another_problems_id(taken):
    own = problem_id(taken, {})
    assert own != taken and is_of_file(own, taken)
    assert not is_of_file(taken, taken) and not is_of_file(taken, taken.partition("-")[0])


def test_a_file_whose_name_only_begins_as_an_op_keeps_it():
    assert problem_id("paged_attention-v2", {}) == "paged_attention-v2"


def test_an_edit_may_change_all_but_the_id():
    names = {"id": "a-n=4", "op": "a", "family": "other", "file": "a.py"}
    known = {"a-n=4": ProblemRecord(params={"n": 4}, dtype="f16", flops=8, **names)}
    add_problem(known, edited := ProblemRecord(params={"n": "4"}, dtype="f32", **names))
    assert known == {"a-n=4": edited}


def test_a_signature_may_have_aliases_attributes_and_comments():
    text = """!row = tensor<4xbf16>
    // func.func @old(%x: tensor<?xf32>)
    func.func private @helper(%x: f32) -> f32
    util.func public @f(%a: !row {iree.abi.name = "a, (b"}, %b: !torch.vtensor<[2,3],si8>)
        -> (!row, tensor<f32>) {}"""
    signature = read_signature(text, "f.mlir")
    assert (signature.function, signature.line) == ("f", 4)
    assert signature.inputs == (((4,), "bf16"), ((2, 3), "i8"))
    assert signature.outputs == (((4,), "bf16"), ((), "f32"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "f.mlir: it has no public function"),
        ("func.func @a() {}\nfunc.func @b() {}", "f.mlir:2: it has several public functions"),
        ("func.func @a(%x: f32) -> tensor<f32>", "f.mlir:1: @a: f32 is no tensor"),
        ("func.func @a(%x: tensor<f32>) {}", "returns nothing"),
        ("func.func @a(%x: tensor<f32>", "not closed"),
    ],
)
def test_a_signature_that_cannot_be_run_is_explained(text, words):
    with pytest.raises(FileFault, match=words):
        read_signature(text, "f.mlir")
