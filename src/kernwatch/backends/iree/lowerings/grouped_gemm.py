"""Grouped GEMM and MoE.

Shapes are static and the routing is not. So each expert's rows are padded to whole tiles, and each
tile gathers its expert's weights. Working out the tiles from the rows' ends is part of the time.
"""

from typing import NamedTuple

from kernwatch.backends.iree.lowerings.fused_gemm import ACTIVATION_BODIES
from kernwatch.backends.iree.mlir import Function, Lowering, Program, Value, converted
from kernwatch.ops.grouped_gemm import GroupedGemm
from kernwatch.ops.moe import Moe
from kernwatch.ops.routing import most_tiles


class _Tiling(NamedTuple):
    expert_of_tile: Value
    # Tiles × their height. Padding repeats a row that exists.
    row_of_slot: Value
    slot_of_row: Value


def _grouped_gemm(problem: GroupedGemm) -> Program:
    main = Function(*problem.inputs)
    x, weights, ends = main.arguments
    tiling = _tiling(main, ends, problem.m)
    sums = _product(main, main.gather(x, tiling.row_of_slot), weights, tiling)
    return main.program(main.gather(_by_slot(main, sums, problem.dtype), tiling.slot_of_row))


def _moe(problem: Moe) -> Program:
    main, dtype = Function(*problem.inputs), problem.dtype
    x, up, down, weights, ends, token_of_row, rows_of_token = main.arguments
    tiling = _tiling(main, ends, problem.rows)
    tokens = main.gather(x, _looked_up(main, token_of_row, tiling.row_of_slot))
    inner = _activated(main, _product(main, tokens, up, tiling), problem)
    results = _by_slot(main, _product(main, inner, down, tiling), dtype)
    chosen = main.gather(results, _looked_up(main, tiling.slot_of_row, rows_of_token))
    loops = {"t": problem.tokens, "n": problem.model_dim, "choice": problem.topk}
    body = f"""
        {converted("%result", "%x0", dtype, "f32")}
        %weighted = arith.mulf %result, %x1 : f32
        %next = arith.addf %partial, %weighted : f32"""
    inputs = [(chosen, "t, choice, n"), (weights, "t, choice")]
    return main.program(main.convert(main.generic(loops, inputs, "t, n", "f32", body), dtype))


def _product(main: Function, rows: Value, weights: Value, tiling: _Tiling) -> Value:
    (tiles, height, k), picked = rows.shape, main.gather(weights, tiling.expert_of_tile)
    loops = {"t": tiles, "m": height, "n": weights.shape[1], "k": k}
    return main.contract(loops, (rows, "t, m, k"), (picked, "t, n, k"), "t, m, n")


def _by_slot(main: Function, sums: Value, dtype: str) -> Value:
    (tiles, height, n), rounded = sums.shape, main.convert(sums, dtype)
    op = f"tensor.collapse_shape {rounded} [[0, 1], [2]] : {rounded.type} into"
    return main.tensor(op, (tiles * height, n), dtype)


def _activated(main: Function, sums: Value, problem: Moe) -> Value:
    shape, dtype = (*sums.shape[:2], problem.inter_dim), problem.dtype
    hidden = main.convert(sums, dtype)
    halves = [
        main.tensor(
            f"tensor.extract_slice {hidden}[0, 0, {half * problem.inter_dim}] {list(shape)} "
            f"[1, 1, 1] : {hidden.type} to",
            shape,
            dtype,
        )
        for half in range(1 + problem.gated)
    ]
    gating = f"{converted('%up', '%x1', dtype, 'f32')}\n%gated = arith.mulf %activated, %up : f32"
    body = f"""
        {converted("%value", "%x0", dtype, "f32")}
        {ACTIVATION_BODIES[problem.activation]}
        {gating if problem.gated else ""}
        {converted("%next", "%gated" if problem.gated else "%activated", "f32", dtype)}"""
    loops, inputs = dict(zip("tmn", shape, strict=True)), [(half, "t, m, n") for half in halves]
    return main.generic(loops, inputs, "t, m, n", dtype, body)


def _entry(name: str, table: Value, at: str) -> str:
    """Lines that define `name` as a vector's entry at an i32."""
    return f"""
        {name}_at = arith.index_cast {at} : i32 to index
        {name} = tensor.extract {table}[{name}_at] : {table.type}"""


def _counter(name: str, loop: int) -> str:
    return f"""
        {name}_index = linalg.index {loop} : index
        {name} = arith.index_cast {name}_index : index to i32"""


def _looked_up(main: Function, table: Value, places: Value) -> Value:
    loops = dict(zip("ij", places.shape, strict=True))
    return main.generic(loops, [(places, "i, j")], "i, j", "i32", _entry("%next", table, "%x0"))


def _tiling(main: Function, ends: Value, rows: int) -> _Tiling:
    (experts,) = ends.shape
    # A power of two near an expert's mean load, in the range that matrix instructions suit.
    height = min(128, max(16, 1 << (rows // experts).bit_length() >> 1))
    tiles = most_tiles(rows, experts, height)
    zero, one, side, overhang, last_row = (
        main.constant(number, "i32") for number in (0, 1, height, height - 1, rows - 1)
    )

    def over_experts(loop: dict[str, int], table: list[Value], body: str) -> Value:
        """For each %i of the loop, the sum of the %term that `body` gives for each expert %e."""
        lines = f"{_counter('%i', 0)}{_counter('%e', 1)}{body}"
        total = f"{lines}\n%next = arith.addi %partial, %term : i32"
        return main.generic(loop | {"e": experts}, [(x, "e") for x in table], "i", "i32", total)

    def last_that_starts_by(count: int, starts: Value) -> Value:
        """An empty expert starts where the next one does, and so is passed over."""
        body = f"""
            %reached = arith.cmpi sle, %x0, %i : i32
            %later = arith.cmpi sgt, %e, {zero} : i32
            %counts = arith.andi %reached, %later : i1
            %term = arith.extui %counts : i1 to i32"""
        return over_experts({"i": count}, [starts], body)

    start_of = f"""{_counter("%e", 0)}
        %before = arith.subi %e, {one} : i32
        %within = arith.maxsi %before, {zero} : i32{_entry("%end", ends, "%within")}
        %is_first = arith.cmpi eq, %e, {zero} : i32
        %next = arith.select %is_first, {zero}, %end : i32"""
    starts = main.generic({"e": experts}, [], "e", "i32", start_of)
    tiles_before = f"""
        %load = arith.subi %x0, %x1 : i32
        %padded = arith.addi %load, {overhang} : i32
        %tiles = arith.divui %padded, {side} : i32
        %is_before = arith.cmpi slt, %e, %i : i32
        %term = arith.select %is_before, %tiles, {zero} : i32"""
    first_tiles = over_experts({"i": experts}, [ends, starts], tiles_before)
    # How far an expert's slots lie after its rows.
    shift = f"""{_entry("%first", first_tiles, "%x0")}{_entry("%start", starts, "%x0")}
        %first_slot = arith.muli %first, {side} : i32
        %shift = arith.subi %first_slot, %start : i32"""
    expert_of_tile = last_that_starts_by(tiles, first_tiles)
    row_of = f"""{shift}{_counter("%t", 0)}{_counter("%m", 1)}
        %top = arith.muli %t, {side} : i32
        %slot = arith.addi %top, %m : i32
        %row = arith.subi %slot, %shift : i32
        %next = arith.minsi %row, {last_row} : i32"""
    slot_of = f"{shift}{_counter('%row', 0)}\n%next = arith.addi %row, %shift : i32"
    return _Tiling(
        expert_of_tile,
        main.generic({"t": tiles, "m": height}, [(expert_of_tile, "t")], "t, m", "i32", row_of),
        main.generic({"i": rows}, [(last_that_starts_by(rows, starts), "i")], "i", "i32", slot_of),
    )


LOWERINGS = (
    Lowering("grouped_gemm", _grouped_gemm),
    Lowering("moe", _moe, ("gated", "activation")),
)
