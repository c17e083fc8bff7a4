"""A backend for an outside op, with one metric from its builds and one from its runs."""

from kernwatch.backends import Backend, Code, Launch, Metric, Source


class Stepwise(Backend):
    """Softmax as a Python expression. The variant `axis=0` sums the wrong way."""

    ops = ("softmax",)
    op_params = {"softmax": ("rows", "cols", "dtype")}  # noqa: RUF012
    variant_keys = ("axis",)
    metrics = (Metric("source_bytes", "B", exact=True), Metric("scratch_bytes", "B", exact=True))

    def source(self, kernel, target):
        return Source(f"e / e.sum({kernel.params.get('axis', -1)}, keepdim=True)")

    def compile(self, kernel, source, target, folder):
        (folder / "expression").write_text(source.text)
        # Nothing is compiled. Left to be measured, the time would round to 0 or 1 ms by chance.
        metrics = {"source_bytes": len(source.text)}
        return Code(source.text.encode().hex(), compile_s=0, metrics=metrics)

    def load(self, kernel, inputs, card, folder):
        (x,), code = inputs, compile((folder / "expression").read_text(), "softmax", "eval")
        return Launch(
            lambda: eval(code, {"e": x.float().exp()}).to(x.dtype),
            metrics=lambda: {"scratch_bytes": 4 * x.numel()},
        )
