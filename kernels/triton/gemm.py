"""Batched and scaled GEMM. Sizes are constants, so the compiler knows every stride's alignment."""

import triton
import triton.language as tl


@triton.jit
def load_tile(pointers, rows_ok, columns_ok, MASK_ROWS: tl.constexpr, MASK_COLUMNS: tl.constexpr):
    """Zeros past an edge. An axis that the tiles divide gets no mask."""
    if MASK_ROWS and MASK_COLUMNS:
        tile = tl.load(pointers, rows_ok[:, None] & columns_ok[None, :], other=0.0)
    elif MASK_ROWS:
        tile = tl.load(pointers, rows_ok[:, None], other=0.0)
    elif MASK_COLUMNS:
        tile = tl.load(pointers, columns_ok[None, :], other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def banded(
    tile,
    TILES_M: tl.constexpr,
    TILES_N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    BAND: tl.constexpr,
):
    """A tile's rows and columns.

    Programs go down a band of BAND tile rows before moving right, so that those that run together
    share their operands in the cache.
    """
    band_top = tile // (BAND * TILES_N) * BAND
    band_height = tl.minimum(TILES_M - band_top, BAND)
    in_band = tile % (BAND * TILES_N)
    rows = (band_top + in_band % band_height) * TILE_M + tl.arange(0, TILE_M)
    return rows, in_band // band_height * TILE_N + tl.arange(0, TILE_N)


@triton.jit
def gemm(
    a,
    b,
    out,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TRANS_A: tl.constexpr,
    TRANS_B: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    BAND: tl.constexpr,
    SLICES: tl.constexpr,
    SUM_IN_F16: tl.constexpr,
    WIDE: tl.constexpr,
):
    """One program for each tile of `out`, which is batch × SLICES × M × N.

    Each slice sums its own stretch of K. WIDE asks for 64-bit offsets.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    TILES_M: tl.constexpr = (M + TILE_M - 1) // TILE_M
    TILES_N: tl.constexpr = (N + TILE_N - 1) // TILE_N
    STEPS: tl.constexpr = (K + TILE_K * SLICES - 1) // (TILE_K * SLICES)
    RAGGED_K: tl.constexpr = K % (TILE_K * SLICES) != 0
    A_STRIDE_M: tl.constexpr = 1 if TRANS_A else K
    A_STRIDE_K: tl.constexpr = M if TRANS_A else 1
    B_STRIDE_K: tl.constexpr = 1 if TRANS_B else N
    B_STRIDE_N: tl.constexpr = K if TRANS_B else 1

    program = tl.program_id(0).to(INDEX)
    matrix = program // (TILES_M * TILES_N)
    rows, columns = banded(program % (TILES_M * TILES_N), TILES_M, TILES_N, TILE_M, TILE_N, BAND)
    depths = matrix % SLICES * STEPS * TILE_K + tl.arange(0, TILE_K)

    batch = matrix // SLICES
    a_tile = a + batch * M * K + (rows[:, None] * A_STRIDE_M + depths[None, :] * A_STRIDE_K)
    b_tile = b + batch * K * N + (depths[:, None] * B_STRIDE_K + columns[None, :] * B_STRIDE_N)
    advance = tl.full((), TILE_K, INDEX)

    if a.dtype.element_ty == tl.int8:
        total = tl.zeros((TILE_M, TILE_N), tl.int32)
    else:
        total = tl.zeros((TILE_M, TILE_N), tl.float16 if SUM_IN_F16 else tl.float32)
    PRECISION: tl.constexpr = "ieee" if a.dtype.element_ty == tl.float32 else None
    for step in range(STEPS):
        depths_ok = depths < K - step * advance
        left = load_tile(a_tile, rows < M, depths_ok, M % TILE_M != 0, RAGGED_K)
        right = load_tile(b_tile, depths_ok, columns < N, RAGGED_K, N % TILE_N != 0)
        if a.dtype.element_ty.is_fp8():
            # Hopper's matrix units sum fp8 products in about 14 bits, so they get one tile only.
            total += tl.dot(left, right)
        else:
            total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)
        a_tile += advance * A_STRIDE_K
        b_tile += advance * B_STRIDE_K

    out_tile = out + matrix * M * N + (rows[:, None] * N + columns[None, :])
    result = total.to(out.dtype.element_ty)
    if M % TILE_M == 0 and N % TILE_N == 0:
        tl.store(out_tile, result)
    else:
        tl.store(out_tile, result, (rows < M)[:, None] & (columns < N)[None, :])


@triton.jit
def scaled_gemm(
    a,
    b,
    scale_a,
    scale_b,
    out,
    bias,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SCALING: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    BAND: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    FLUSH: tl.constexpr,
    BIAS: tl.constexpr,
    WIDE: tl.constexpr,
):
    """A Bᵀ, with one program for each tile of `out`, which is SLICES × M × N.

    A scale covers BLOCK values of K where SCALING is "block" or "mx". FORMAT is an MX type's name.
    Unless FLUSH is 0, the matrix unit's sum is moved to an f32 one after every FLUSH steps.
    With BIAS, the first slice adds `bias`. Without it, `bias` is a constant and so no argument.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    TILES_M: tl.constexpr = (M + TILE_M - 1) // TILE_M
    TILES_N: tl.constexpr = (N + TILE_N - 1) // TILE_N
    STEPS: tl.constexpr = (K + TILE_K * SLICES - 1) // (TILE_K * SLICES)
    RAGGED_K: tl.constexpr = K % (TILE_K * SLICES) != 0
    PACKED: tl.constexpr = 2 if FORMAT == "e2m1" else 1
    WIDTH: tl.constexpr = K // PACKED
    BLOCKS: tl.constexpr = K // BLOCK

    program = tl.program_id(0).to(INDEX)
    part = program // (TILES_M * TILES_N)
    rows, columns = banded(program % (TILES_M * TILES_N), TILES_M, TILES_N, TILE_M, TILE_N, BAND)
    # Past an edge, the last row is read again, so that only K needs a mask.
    a_rows = tl.minimum(rows, M - 1) if M % TILE_M != 0 else rows
    b_rows = tl.minimum(columns, N - 1) if N % TILE_N != 0 else columns
    depths = part * STEPS * (TILE_K // PACKED) + tl.arange(0, TILE_K // PACKED)
    a_tile = a + (a_rows[:, None] * WIDTH + depths[None, :])
    b_tile = b + (b_rows[None, :] * WIDTH + depths[:, None])

    SUMS_INTEGERS: tl.constexpr = a.dtype.element_ty == tl.int8 and SCALING != "mx"
    running = tl.zeros((TILE_M, TILE_N), tl.int32 if SUMS_INTEGERS else tl.float32)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    if SCALING == "block":
        block_scales = scale_b + tl.min(columns, 0) // BLOCK * BLOCKS
    # Given the stages here, Triton also loads the scales ahead.
    for step in tl.range(STEPS, num_stages=STAGES):
        depths_ok = depths < WIDTH - step * (TILE_K // PACKED)
        left = load_tile(a_tile, None, depths_ok, False, RAGGED_K)
        right = load_tile(b_tile, depths_ok, None, RAGGED_K, False)
        first_block = (part * STEPS + step) * TILE_K // BLOCK
        if SCALING == "mx":
            blocks = first_block + tl.arange(0, TILE_K // BLOCK)[None, :]
            blocks = tl.minimum(blocks, BLOCKS - 1) if RAGGED_K else blocks
            of_a = tl.load(scale_a + a_rows[:, None] * BLOCKS + blocks).to(tl.uint8)
            of_b = tl.load(scale_b + b_rows[:, None] * BLOCKS + blocks).to(tl.uint8)
            if PACKED == 2:
                left, right = left.to(tl.uint8), right.to(tl.uint8)
            total = tl.dot_scaled(left, of_a, FORMAT, right, of_b, FORMAT, total)
        elif SCALING == "block":
            block = tl.minimum(first_block, BLOCKS - 1) if RAGGED_K else first_block
            of_a = tl.load(scale_a + block * M + a_rows)
            of_b = tl.load(block_scales + block)
            total += tl.dot(left, right) * (of_a * of_b)[:, None]
        else:
            running = tl.dot(left, right, running, out_dtype=running.dtype)
            if FLUSH:  # noqa: SIM102 (decided when compiling)
                if step % FLUSH == FLUSH - 1:
                    total += running
                    running = tl.zeros_like(running)
        a_tile += TILE_K // PACKED
        b_tile += TILE_K // PACKED

    if SCALING == "tensor":
        total = (total + running) * (tl.load(scale_a) * tl.load(scale_b))
    elif SCALING == "row":
        of_rows, of_columns = tl.load(scale_a + a_rows), tl.load(scale_b + b_rows)
        total = (total + running) * of_rows[:, None] * of_columns[None, :]
    if BIAS:
        total += tl.where(part == 0, tl.load(bias + b_rows).to(tl.float32), 0.0)[None, :]
    out_tile = out + part * M * N + (rows[:, None] * N + columns[None, :])
    tl.store(out_tile, total.to(out.dtype.element_ty), (rows < M)[:, None] & (columns < N)[None, :])


@triton.jit
def sum_slices(
    partial, out, SIZE: tl.constexpr, SLICES: tl.constexpr, TILE: tl.constexpr, WIDE: tl.constexpr
):
    """Add up the slices of a split-k GEMM in a fixed order; atomics would not repeat exactly."""
    TILES: tl.constexpr = (SIZE + TILE - 1) // TILE
    program = tl.program_id(0).to(tl.int64 if WIDE else tl.int32)
    batch = program // TILES
    offsets = program % TILES * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), partial.dtype.element_ty)
    for index in tl.static_range(SLICES):
        total += tl.load(partial + (batch * SLICES + index) * SIZE + offsets, offsets < SIZE)
    tl.store(out + batch * SIZE + offsets, total.to(out.dtype.element_ty), offsets < SIZE)
