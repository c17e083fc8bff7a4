"""Grouped GEMM and MoE. Rows are sorted by expert, and `ends` has the end of each expert's.

The grid has as many programs as the worst routing needs, and those left over end at once.
"""

import triton
import triton.language as tl


@triton.jit
def locate(
    ends,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILES_N: tl.constexpr,
    BAND: tl.constexpr,
):
    """This program's expert, its tile's first row, the expert's end, and the tile's column.

    Within an expert, programs go down a band of BAND tile rows before moving right, so that those
    that run together share their operands in the cache.
    """
    experts = tl.arange(0, PADDED_EXPERTS)
    exists = experts < EXPERTS
    stops = tl.load(ends + experts, exists, other=0)
    starts = tl.load(ends + experts - 1, exists & (experts > 0), other=0)
    heights = (stops - starts + TILE_M - 1) // TILE_M
    program = tl.program_id(0)
    is_past = tl.cumsum(heights, 0) * TILES_N <= program
    expert = tl.sum(is_past.to(tl.int32), 0)
    start = tl.sum(tl.where(experts == expert, starts, 0), 0)
    stop = tl.sum(tl.where(experts == expert, stops, 0), 0)

    tile = program - tl.sum(tl.where(is_past, heights, 0), 0) * TILES_N
    band_top = tile // (BAND * TILES_N) * BAND
    below = (stop - start + TILE_M - 1) // TILE_M - band_top
    band_height = tl.maximum(tl.minimum(below, BAND), 1)
    in_band = tile % (BAND * TILES_N)
    return expert, start + (band_top + in_band % band_height) * TILE_M, stop, in_band // band_height


@triton.jit
def product(x, weights, x_rows, weight_rows, K: tl.constexpr, TILE_K: tl.constexpr):
    """The given rows of `x` times those of `weights`, transposed. Each row has K values."""
    PRECISION: tl.constexpr = "ieee" if x.dtype.element_ty == tl.float32 else None
    depths = tl.arange(0, TILE_K)
    x_tile = x + (x_rows[:, None] * K + depths[None, :])
    weight_tile = weights + (weight_rows[None, :] * K + depths[:, None])
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for depth in range(0, K, TILE_K):
        if K % TILE_K == 0:
            left, right = tl.load(x_tile), tl.load(weight_tile)
        else:
            left = tl.load(x_tile, depths[None, :] < K - depth, other=0.0)
            right = tl.load(weight_tile, depths[:, None] < K - depth, other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        x_tile += TILE_K
        weight_tile += TILE_K
    return total


@triton.jit
def store_tile(out, tile, rows, stop, columns, N: tl.constexpr):
    inside = (rows < stop)[:, None] & (columns < N)[None, :]
    tl.store(out + (rows[:, None] * N + columns[None, :]), tile.to(out.dtype.element_ty), inside)


@triton.jit
def grouped_gemm(
    x,
    weights,
    ends,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    BAND: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Past an edge, the last row is read again, so that only K needs a mask."""
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    TILES_N: tl.constexpr = (N + TILE_N - 1) // TILE_N
    expert, top, stop, column = locate(ends, EXPERTS, PADDED_EXPERTS, TILE_M, TILES_N, BAND)
    if expert < EXPERTS:
        rows = top.to(INDEX) + tl.arange(0, TILE_M)
        columns = column * TILE_N + tl.arange(0, TILE_N)
        weight_rows = expert.to(INDEX) * N + tl.minimum(columns, N - 1)
        total = product(x, weights, tl.minimum(rows, stop - 1), weight_rows, K, TILE_K)
        store_tile(out, total, rows, stop, columns, N)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        result = tl.maximum(x, 0.0)
    elif ACTIVATION == "gelu":
        result = x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        result = x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    else:
        result = x * tl.sigmoid(x)
    return result


@triton.jit
def expert_up(
    x,
    weights,
    ends,
    token_of_row,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    BAND: tl.constexpr,
    WIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
):
    """A grouped GEMM that gathers its rows from the tokens `x`, and applies the activation.

    If GATED, a tile's columns are of the gate and of the up projection in turn. Each pair then
    ends up in one thread, and `out` is half as wide as N.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    TILES_N: tl.constexpr = (N + TILE_N - 1) // TILE_N
    expert, top, stop, column = locate(ends, EXPERTS, PADDED_EXPERTS, TILE_M, TILES_N, BAND)
    if expert < EXPERTS:
        rows = top.to(INDEX) + tl.arange(0, TILE_M)
        tokens = tl.load(token_of_row + tl.minimum(rows, stop - 1)).to(INDEX)
        columns = column * TILE_N + tl.arange(0, TILE_N)
        inside = tl.minimum(columns, N - 1)
        in_expert = inside % 2 * (N // 2) + inside // 2 if GATED else inside
        total = product(x, weights, tokens, expert.to(INDEX) * N + in_expert, K, TILE_K)
        if GATED:
            gate, up = tl.split(tl.reshape(total, (TILE_M, TILE_N // 2, 2)))
            pairs = column * (TILE_N // 2) + tl.arange(0, TILE_N // 2)
            store_tile(out, activate(gate, ACTIVATION) * up, rows, stop, pairs, N // 2)
        else:
            store_tile(out, activate(total, ACTIVATION), rows, stop, columns, N)


@triton.jit
def combine(
    results, rows_of_token, weights, out, N: tl.constexpr, TOPK: tl.constexpr, TILE: tl.constexpr
):
    """Add up each token's weighted results in a fixed order; atomics would not repeat exactly."""
    TILES: tl.constexpr = (N + TILE - 1) // TILE
    token = (tl.program_id(0) // TILES).to(tl.int64)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    for choice in tl.static_range(TOPK):
        row = tl.load(rows_of_token + token * TOPK + choice).to(tl.int64)
        result = tl.load(results + row * N + columns, columns < N)
        total += tl.load(weights + token * TOPK + choice) * result
    tl.store(out + token * N + columns, total.to(out.dtype.element_ty), columns < N)
