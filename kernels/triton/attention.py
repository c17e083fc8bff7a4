"""Flash attention, forward: the softmax is built up tile by tile, and no score is stored."""

import triton
import triton.language as tl


@triton.jit
def load_rows(matrix, rows, count, RAGGED: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """A tile of rows of a count × WIDTH matrix, with zeros past its edges."""
    columns = tl.arange(0, PADDED)[None, :]
    pointers = matrix + (rows[:, None] * WIDTH + columns)
    if not RAGGED and WIDTH == PADDED:
        tile = tl.load(pointers)
    elif WIDTH == PADDED:
        tile = tl.load(pointers, rows[:, None] < count, other=0.0)
    else:
        tile = tl.load(pointers, (rows[:, None] < count) & (columns < WIDTH), other=0.0)
    return tile


@triton.jit
def attention(
    q,
    k,
    v,
    out,
    SEQ_Q: tl.constexpr,
    SEQ_KV: tl.constexpr,
    DIM_QK: tl.constexpr,
    DIM_V: tl.constexpr,
    PADDED_QK: tl.constexpr,
    PADDED_V: tl.constexpr,
    GROUP: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    SLICES: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
):
    """One program for TILE_M queries of one head. GROUP heads in a row share keys and values.

    With several SLICES, each takes its own stretch of the keys, and `out` is for `merge_slices`.
    A row sees only its last WINDOW keys, unless that is 0. SCALE includes log2(e), for `exp2`.
    WIDE asks for 64-bit offsets.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    TILES: tl.constexpr = (SEQ_Q + TILE_M - 1) // TILE_M
    RAGGED_KV: tl.constexpr = SEQ_KV % TILE_N != 0
    FP8: tl.constexpr = q.dtype.element_ty.is_fp8()
    PRECISION: tl.constexpr = "ieee" if q.dtype.element_ty == tl.float32 else None
    program = tl.program_id(0).to(INDEX)
    matrix = program // TILES
    head = matrix // SLICES
    # Under a causal mask the last rows have the most work, so they start first.
    top = (TILES - 1 - program % TILES if CAUSAL else program % TILES) * TILE_M
    rows = top + tl.arange(0, TILE_M)
    q += head * SEQ_Q * DIM_QK
    k += head // GROUP * SEQ_KV * DIM_QK
    v += head // GROUP * SEQ_KV * DIM_V
    queries = load_rows(q, rows, SEQ_Q, SEQ_Q % TILE_M != 0, DIM_QK, PADDED_QK)

    # Every row sees the first `clear` keys, and none sees a key from `stop` on.
    if CAUSAL:
        last_keys = rows + (SEQ_KV - SEQ_Q)
        clear = top + (SEQ_KV - SEQ_Q + 1)
        stop = tl.minimum(top + TILE_M + (SEQ_KV - SEQ_Q), SEQ_KV)
    else:
        last_keys = tl.full((TILE_M,), SEQ_KV - 1, INDEX)
        clear = tl.full((), SEQ_KV, INDEX)
        stop = clear

    # Every slice gets a step, if only a masked one. Around a loop that might not run, ptxas
    # serialises wgmma, so the second maximum spells that out.
    all_steps = tl.maximum((stop + TILE_N - 1) // TILE_N, SLICES)
    if WINDOW:
        # The steps that are before the window of even the first row.
        skipped = tl.minimum(tl.maximum(clear - WINDOW, 0) // TILE_N, all_steps - SLICES)
        all_steps -= skipped
    first_step = matrix % SLICES * all_steps // SLICES
    steps = tl.maximum((matrix % SLICES + 1) * all_steps // SLICES - first_step, 1)
    if WINDOW:
        first_step += skipped

    # `peak` is each row's highest score so far; `total` and `weight_sum` are relative to it.
    peak = tl.full((TILE_M,), -1e30, tl.float32)  # Finite, or a masked row would give NaN.
    total = tl.zeros((TILE_M, PADDED_V), tl.float32)
    weight_sum = tl.zeros((TILE_M,), tl.float32)
    # One loop with a branch: a second loop for the masked tiles makes ptxas serialise wgmma.
    for step in range(steps):
        first_key = (first_step + step) * TILE_N
        positions = first_key + tl.arange(0, TILE_N)
        keys = load_rows(k, positions, SEQ_KV, RAGGED_KV, DIM_QK, PADDED_QK)
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        if WINDOW:
            if (first_key + TILE_N > clear) | (first_key < stop - WINDOW):
                distance = last_keys[:, None] - positions[None, :]
                scores = tl.where((distance >= 0) & (distance < WINDOW), scores, float("-inf"))
        elif CAUSAL or RAGGED_KV:  # noqa: SIM102 (decided when compiling)
            if first_key + TILE_N > clear:
                scores = tl.where(positions[None, :] <= last_keys[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        # fp8 weights reach 2^7 instead of 1, or small ones would vanish. The factor cancels.
        base = new_peak - 7 if FP8 else new_peak
        weights = tl.exp2(scores * SCALE - base[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        total *= decay[:, None]
        values = load_rows(v, positions, SEQ_KV, RAGGED_KV, DIM_V, PADDED_V)
        if FP8:
            # Hopper's matrix units sum fp8 products in about 14 bits, so they get one tile only.
            total += tl.dot(weights.to(values.dtype), values)
        else:
            total = tl.dot(weights.to(values.dtype), values, total, input_precision=PRECISION)

    # A query that sees no key gets zeros.
    weight_sum = tl.maximum(weight_sum, 1e-30)
    result = total * (1 / weight_sum)[:, None]
    columns = tl.arange(0, PADDED_V)[None, :]
    out += matrix * SEQ_Q * OUT_WIDTH
    pointers = out + (rows[:, None] * OUT_WIDTH + columns)
    inside = (rows[:, None] < SEQ_Q) & (columns < DIM_V)
    tl.store(pointers, result.to(out.dtype.element_ty), inside)
    if SLICES > 1:
        tl.store(out + rows * OUT_WIDTH + DIM_V, peak + tl.log2(weight_sum), rows < SEQ_Q)


@triton.jit
def paged_attention(
    q,
    k,
    v,
    table,
    lengths,
    out,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    POOL_ROWS: tl.constexpr,
    DIM_QK: tl.constexpr,
    DIM_V: tl.constexpr,
    PADDED_QK: tl.constexpr,
    PADDED_V: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    SLICES: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
):
    """One program for TILE_M of the GROUP queries that share one of a sequence's HEADS key heads.

    The pools `k` and `v` are pages × HEADS × PAGE rows, POOL_ROWS in all. A tile of keys may span
    pages. Slices and the softmax are as in `attention`.
    """
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    TILES: tl.constexpr = (GROUP + TILE_M - 1) // TILE_M
    PRECISION: tl.constexpr = "ieee" if q.dtype.element_ty == tl.float32 else None
    program = tl.program_id(0).to(INDEX)
    matrix = program // TILES
    head = matrix // SLICES
    rows = program % TILES * TILE_M + tl.arange(0, TILE_M)
    q += head * GROUP * DIM_QK
    table += head // HEADS * TABLE_WIDTH
    queries = load_rows(q, rows, GROUP, GROUP % TILE_M != 0, DIM_QK, PADDED_QK)
    length = tl.load(lengths + head // HEADS)

    all_steps = (length + TILE_N - 1) // TILE_N
    first_step = matrix % SLICES * all_steps // SLICES
    steps = (matrix % SLICES + 1) * all_steps // SLICES - first_step

    peak = tl.full((TILE_M,), -1e30, tl.float32)
    total = tl.zeros((TILE_M, PADDED_V), tl.float32)
    weight_sum = tl.zeros((TILE_M,), tl.float32)
    for step in range(steps):
        positions = (first_step + step) * TILE_N + tl.arange(0, TILE_N)
        used = positions < length
        pages = tl.load(table + positions // PAGE, used, other=0).to(INDEX)
        # Past the sequence's end, a row outside the pool, which is not loaded.
        slots = tl.where(used, (pages * HEADS + head % HEADS) * PAGE + positions % PAGE, POOL_ROWS)
        keys = load_rows(k, slots, POOL_ROWS, True, DIM_QK, PADDED_QK)
        values = load_rows(v, slots, POOL_ROWS, True, DIM_V, PADDED_V)
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        scores = tl.where(used[None, :], scores * SCALE, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        total *= decay[:, None]
        total = tl.dot(weights.to(values.dtype), values, total, input_precision=PRECISION)

    # A short sequence leaves some slices without a key.
    weight_sum = tl.maximum(weight_sum, 1e-30)
    result = total * (1 / weight_sum)[:, None]
    columns = tl.arange(0, PADDED_V)[None, :]
    out += matrix * GROUP * OUT_WIDTH
    pointers = out + (rows[:, None] * OUT_WIDTH + columns)
    tl.store(pointers, result.to(out.dtype.element_ty), (rows[:, None] < GROUP) & (columns < DIM_V))
    if SLICES > 1:
        tl.store(out + rows * OUT_WIDTH + DIM_V, peak + tl.log2(weight_sum), rows < GROUP)


@triton.jit
def merge_slices(
    partial,
    out,
    SEQ_Q: tl.constexpr,
    DIM_V: tl.constexpr,
    PADDED_V: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    PADDED_SLICES: tl.constexpr,
):
    """One program for each query: the weighted mean of its slices' results.

    `partial` is heads × SLICES × SEQ_Q × WIDTH. A row holds a result, then the log of its weight.
    """
    query = tl.program_id(0).to(tl.int64)
    slices = tl.arange(0, PADDED_SLICES)
    rows = partial + ((query // SEQ_Q * SLICES + slices) * SEQ_Q + query % SEQ_Q) * WIDTH
    logs = tl.load(rows + DIM_V, slices < SLICES, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    columns = tl.arange(0, PADDED_V)
    inside = (slices < SLICES)[:, None] & (columns < DIM_V)[None, :]
    results = tl.load(rows[:, None] + columns[None, :], inside, other=0.0)
    mean = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + query * DIM_V + columns, mean.to(out.dtype.element_ty), columns < DIM_V)
