"""The type and scaling that a config's `quantization_config` gives its linear layers."""

import re
from typing import Any

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.listed import CallTally

_FP8 = "f8E4M3FN"
# By compressed-tensors' strategies for the weights and the activations.
_STRATEGIES = {
    ("tensor", "tensor"): "tensor",
    ("channel", "token"): "row",
    ("block", "group"): "block",
}
# Modules that are never listed as quantised, or not listed at all.
_UNQUANTIZED = re.compile(r"lm_head|embed|norm|vis(ion|ual)|projector|router|gate\$?$|eh_proj")


def read_quantization(config: Any, tally: CallTally) -> dict[str, str]:
    """`dtype` and `scaling`; nothing for a model that is not quantised."""
    if not config:
        return {}
    try:
        method, scheme = config.get("quant_method"), _scheme(config)
        keys = ("modules_to_not_convert", "ignored_layers", "ignore")
        kept = [name for key in keys for name in config.get(key) or ()]
        kept = [name for name in kept if not _UNQUANTIZED.search(name)]
    except (AttributeError, LookupError, TypeError, ValueError):
        method, scheme, kept = "of this form", None, []
    if scheme is None or kept:
        what = f"leaves out {kept[0]:.60}" if scheme else f"is {method!s:.40}"
        raise InputError(
            f"quantization_config {what}, which cannot be stated. Only fp8 or i8 weights and "
            "activations in every layer can, scaled by tensor, row or 128 × 128 block. Delete "
            "quantization_config to track the unquantised model."
        )
    dtype, scaling = scheme
    tally.assume(
        f"Linear layers are {'fp8' if dtype == _FP8 else dtype} with {scaling} scaling, except "
        "routers and lm_head. Quantising their inputs is no part of the problems."
    )
    return {"dtype": dtype, "scaling": scaling}


def _scheme(config: dict[str, Any]) -> tuple[str, str] | None:
    method = config.get("quant_method")
    if method == "fbgemm_fp8":
        return _FP8, "row"
    if method == "fp8" and config.get("fmt", "e4m3") == "e4m3":
        if not (block := config.get("weight_block_size")):
            return _FP8, "tensor"
        return (_FP8, "block") if block == [128, 128] else None
    if method != "compressed-tensors":
        return None
    (group,) = config["config_groups"].values()
    weights, inputs = group["weights"], group.get("input_activations") or {}
    scaling = _STRATEGIES.get((weights["strategy"], inputs.get("strategy", "")))
    kinds = {(part.get("type"), part.get("num_bits")) for part in (weights, inputs)}
    dtype = _FP8 if kinds == {("float", 8)} else "i8" if kinds == {("int", 8)} else None
    is_odd_block = scaling == "block" and weights.get("block_structure") != [128, 128]
    is_partial = group.get("targets", ["Linear"]) != ["Linear"]
    return (dtype, scaling) if dtype and scaling and not (is_odd_block or is_partial) else None
