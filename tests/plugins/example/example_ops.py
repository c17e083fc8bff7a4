"""Two ops from outside the package: a plain one, and one with indices and two outputs."""

from dataclasses import dataclass

from kernwatch.ops import Launch, Problem, TensorSpec


@dataclass(frozen=True, kw_only=True)
class Softmax(Problem):
    op = "softmax"
    shapes = ({"rows": 64, "cols": 256}, {"rows": 4, "cols": 4096, "dtype": "f32", "tag": "wide"})

    rows: int
    cols: int
    scale: float = 1.0
    dtype: str = "f16"

    @property
    def inputs(self):
        return (TensorSpec((self.rows, self.cols), self.dtype),)

    @property
    def output(self):
        return self.inputs[0]

    @property
    def flops(self):
        return 5 * self.rows * self.cols

    def reference(self, x):
        return (x * self.scale).softmax(-1)

    def torch_call(self, inputs, card):
        return Launch(lambda: self.reference(*inputs))


@dataclass(frozen=True, kw_only=True)
class Lookup(Problem):
    """The rows of a table that `picks` indices name, and the place of each one's largest value."""

    op = "lookup"
    shapes = ({"entries": 50, "width": 2000, "picks": 20},)
    input_names = ("indices", "table")

    entries: int
    width: int
    picks: int

    @property
    def inputs(self):
        return TensorSpec((self.picks,), "i32"), TensorSpec((self.entries, self.width), "f32")

    @property
    def outputs(self):
        return TensorSpec((self.picks, self.width), "f32"), TensorSpec((self.picks,), "i64")

    def make_inputs(self, device, seed):
        indices, table = super().make_inputs(device, seed)
        return [indices % self.entries, table]

    def reference(self, indices, table):
        rows = table.index_select(0, indices)
        return rows, rows.argmax(1)

    def torch_call(self, inputs, card):
        return Launch(lambda: self.reference(*inputs))
