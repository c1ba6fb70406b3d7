"""Triton kernels for the derivatives of a term (see `base.py`). The votes stay in registers.

Every tensor in a kernel has five axes: sample, input, p, q and thread. The last has one element for
each thread of a program, so the first four index a thread's registers, and the products need no
shared memory. p and q run over a 4×4 block of a weight matrix, and a *chunk* is the 4 values of a
vote that one block row gives. Memory is packed so that a thread loads 4 floats at a time. In the
letters of `base.py`:

    u            [B, Q/4, I, R, 4]
    w            [J, Q/4, 4, T, P/4, 4]
    c            [B, J, I], or [B, J, 1] if it is the same for all inputs
    x, center    [B, J, R · P/4, 4]
    grad_NAME    the derivative with respect to NAME, in the layout of NAME

Grid axis 1 splits a kernel's loop. Each split writes its own partial sum, and there are no
atomic operations, so the results are deterministic. Indices beyond a tensor's edge are clamped, and
their c is zero.
"""

import triton
import triton.language as tl

RUNTIME_SIZES = ["batch_size", "step_count"]  # a new batch size must not cause a compilation


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def factor_derivatives_kernel(
    u: tl.tensor,
    w: tl.tensor,
    c: tl.tensor,
    x: tl.tensor,
    center: tl.tensor,
    grad_c: tl.tensor,
    grad_x: tl.tensor,
    grad_center: tl.tensor,
    batch_size: tl.tensor,
    step_count: tl.tensor,
    C_LENGTH: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Fill each `grad_*` that is not None. A thread loops over i for one chunk of one output."""
    thread = make_thread_range(TILE)
    thread, chunk = divide_index(thread, TILE.chunk_lanes)
    thread, lane = divide_index(thread, TILE.input_lanes)
    sample_lane, output_lane = divide_index(thread, TILE.output_lanes)
    output_groups: tl.constexpr = (SHAPE.outputs + TILE.output_lanes - 1) // TILE.output_lanes
    sample_lanes: tl.constexpr = (
        TILE.threads // TILE.chunk_lanes // TILE.input_lanes // TILE.output_lanes
    )
    sample_group, output_group = divide_index(tl.program_id(0), output_groups)
    sample, has_sample = locate_samples(sample_group * sample_lanes + sample_lane, batch_size, TILE)
    output, has_output = clamp_index(output_group * TILE.output_lanes + output_lane, SHAPE.outputs)
    chunk, has_chunk = clamp_index(chunk, SHAPE.rows * SHAPE.p_blocks)
    row, p_block = divide_index(chunk, SHAPE.p_blocks)
    is_stored = has_sample & has_output

    if x is not None:
        x_tile = load_x(x, sample, output, chunk, SHAPE, TILE)
        x_tile = tl.where(has_chunk, x_tile, 0.0)
    if center is not None:
        center_tile = load_x(center, sample, output, chunk, SHAPE, TILE)
    term_sum = tl.zeros((TILE.samples, 1, 4, 1, TILE.threads), tl.float32)
    deviation_sum = tl.zeros((TILE.samples, 1, 4, 1, TILE.threads), tl.float32)

    first_step = tl.program_id(1) * step_count
    for step in range(step_count):
        index, has_input = locate_inputs(first_step + step, lane, SHAPE.inputs, TILE)
        u_tiles = load_u(u, sample, index, row, SHAPE, TILE)
        terms = compute_votes(u_tiles, load_w(w, output, index, p_block, SHAPE))
        if c is not None:
            c_tile = load_c(c, sample, output, index, has_input, C_LENGTH, SHAPE, TILE)
        if center is not None:
            terms -= center_tile
            if grad_center is not None:
                deviation_sum += tl.sum(c_tile * terms, 1, keep_dims=True)
            terms *= terms
        if grad_x is not None:
            term_sum += tl.sum(c_tile * terms, 1, keep_dims=True)
        if grad_c is not None:
            pose_sum = sum_lanes(tl.sum(x_tile * terms, 2, keep_dims=True), TILE.chunk_lanes, 1)
            is_writer = make_thread_range(TILE) % TILE.chunk_lanes == 0
            offsets = locate_c(sample, output, index, SHAPE.inputs, SHAPE, TILE)
            mask = is_stored & has_input & is_writer
            tl.store(grad_c + tl.ravel(offsets), tl.ravel(pose_sum), tl.ravel(mask))

    offsets = locate_x(sample + tl.program_id(1) * batch_size, output, chunk, SHAPE, TILE)
    is_stored &= has_chunk & (lane == 0)
    if grad_x is not None:
        term_sum = sum_lanes(term_sum, TILE.input_lanes, TILE.chunk_lanes)
        store_vectors(grad_x, offsets, swap_block_axes(term_sum), is_stored)
    if grad_center is not None:
        derivative = -2 * x_tile * sum_lanes(deviation_sum, TILE.input_lanes, TILE.chunk_lanes)
        store_vectors(grad_center, offsets, swap_block_axes(derivative), is_stored)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def input_derivative_kernel(
    u: tl.tensor,
    w: tl.tensor,
    terms: tl.tuple,
    grad_u: tl.tensor,
    batch_size: tl.tensor,
    step_count: tl.tensor,
    C_LENGTHS: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """∂/∂u of the sum of `terms`. A thread has one row of its inputs, and loops over j."""
    thread = tl.program_id(0) * TILE.threads + make_thread_range(TILE)
    thread, row = divide_index(thread, SHAPE.rows)
    thread, lane = divide_index(thread, TILE.input_lanes)
    input_group, sample_group = divide_index(thread, tl.cdiv(batch_size, TILE.samples))
    sample, has_sample = locate_samples(sample_group, batch_size, TILE)
    index, has_input = locate_inputs(input_group, lane, SHAPE.inputs, TILE)

    u_tiles = load_u(u, sample, index, row, SHAPE, TILE)
    sums = make_zero_tiles(u_tiles)
    first_step = tl.program_id(1) * step_count
    end_step = tl.minimum(first_step + step_count, SHAPE.outputs * SHAPE.p_blocks)
    for step in range(end_step - first_step):
        output, p_block = divide_index(first_step + step, SHAPE.p_blocks)
        w_tiles = load_w(w, output, index, p_block, SHAPE)
        location = sample, output, index, row * SHAPE.p_blocks + p_block
        votes = compute_votes(u_tiles, w_tiles)
        grad_votes = differentiate_terms(terms, votes, location, has_input, C_LENGTHS, SHAPE, TILE)
        updated: tl.tuple = ()
        for q_block in tl.static_range(SHAPE.q_blocks):
            updated += (sums[q_block] + tl.sum(grad_votes * w_tiles[q_block], 2, keep_dims=True),)
        sums = updated

    sample += tl.program_id(1) * batch_size
    for q_block in tl.static_range(SHAPE.q_blocks):
        offsets = locate_u(sample, index, row, q_block, SHAPE, TILE)
        store_vectors(grad_u, offsets, sums[q_block], has_sample & has_input)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def weight_derivative_kernel(
    u: tl.tensor,
    w: tl.tensor,
    terms: tl.tuple,
    grad_w: tl.tensor,
    batch_size: tl.tensor,
    step_count: tl.tensor,
    C_LENGTHS: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """∂/∂w of the sum of `terms`, with a partial sum for each row of a pose.

    A thread has one chunk of one output, and loops over the samples and the positions.
    """
    thread = tl.program_id(0) * TILE.threads + make_thread_range(TILE)
    thread, chunk = divide_index(thread, SHAPE.rows * SHAPE.p_blocks)
    thread, lane = divide_index(thread, TILE.input_lanes)
    type_group, output = divide_index(thread, SHAPE.outputs)
    row, p_block = divide_index(chunk, SHAPE.p_blocks)
    type_index, has_type = locate_inputs(type_group, lane, SHAPE.types, TILE)

    w_tiles = load_w(w, output, type_index, p_block, SHAPE)
    sums = make_zero_tiles(w_tiles)
    positions: tl.constexpr = SHAPE.inputs // SHAPE.types
    first_step = tl.program_id(1) * step_count
    end_step = tl.minimum(first_step + step_count, tl.cdiv(batch_size, TILE.samples) * positions)
    for step in range(end_step - first_step):
        sample_group, position = divide_index(first_step + step, positions)
        sample, has_sample = locate_samples(sample_group, batch_size, TILE)
        index = position * SHAPE.types + type_index
        u_tiles = load_u(u, sample, index, row, SHAPE, TILE)
        location = sample, output, index, chunk
        votes = compute_votes(u_tiles, w_tiles)
        grad_votes = differentiate_terms(terms, votes, location, has_sample, C_LENGTHS, SHAPE, TILE)
        updated: tl.tuple = ()
        for q_block in tl.static_range(SHAPE.q_blocks):
            updated += (sums[q_block] + tl.sum(grad_votes * u_tiles[q_block], 0, keep_dims=True),)
        sums = updated

    output += (tl.program_id(1) * SHAPE.rows + row) * SHAPE.outputs
    for q_block in tl.static_range(SHAPE.q_blocks):
        offsets = locate_w(output, type_index, p_block, q_block, SHAPE)
        store_vectors(grad_w, offsets, sums[q_block], has_type)


@triton.jit
def compute_votes(u_tiles: tl.tuple, w_tiles: tl.tuple) -> tl.tensor:
    votes = -0.0  # unlike 0.0, the compiler may drop its addition
    for q_block in tl.static_range(len(u_tiles)):
        u_columns, w_columns = split_q_axis(u_tiles[q_block]), split_q_axis(w_tiles[q_block])
        for q in tl.static_range(4):  # `tl.sum` adds in a tree, which takes 1.5× the instructions
            votes += u_columns[q] * w_columns[q]
    return votes


@triton.jit
def split_q_axis(tile: tl.tensor) -> tl.tuple:
    shape: tl.constexpr = tile.shape[0], tile.shape[1], tile.shape[2], 1, tile.shape[4], 2, 2
    even, odd = tl.split(tl.reshape(tl.permute(tile, (0, 1, 2, 4, 3)), shape))
    return tl.split(even) + tl.split(odd)


@triton.jit
def differentiate_terms(
    terms: tl.tuple,
    votes: tl.tensor,
    location: tl.tuple,
    mask: tl.tensor,
    C_LENGTHS: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """∂/∂v of the sum of `terms`, each of which is `(c, x)` or `(c, x, center)`."""
    sample, output, index, chunk = location
    grad_votes = -0.0
    for k in tl.static_range(len(terms)):
        c_tile = load_c(terms[k][0], sample, output, index, mask, C_LENGTHS[k], SHAPE, TILE)
        x_tile = load_x(terms[k][1], sample, output, chunk, SHAPE, TILE)
        if len(terms[k]) == 3:
            center_tile = load_x(terms[k][2], sample, output, chunk, SHAPE, TILE)
            grad_votes += 2 * c_tile * (x_tile * (votes - center_tile))
        else:
            grad_votes += c_tile * x_tile
    return grad_votes


@triton.jit
def sum_lanes(values: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Give each of `COUNT` threads that lie `STRIDE` apart the sum of their values."""
    registers: tl.constexpr = values.shape[0] * values.shape[1] * values.shape[2]
    lanes = tl.reshape(values, (registers, values.shape[4] // COUNT // STRIDE, COUNT, STRIDE))
    sums = tl.broadcast_to(tl.sum(lanes, 2, keep_dims=True), lanes.shape)
    return tl.reshape(sums, values.shape)


@triton.jit
def make_zero_tiles(tiles: tl.tuple) -> tl.tuple:
    zeros: tl.tuple = ()
    for k in tl.static_range(len(tiles)):
        zeros += (tl.zeros(tiles[k].shape, tl.float32),)
    return zeros


@triton.jit
def make_thread_range(TILE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, TILE.threads)[None, None, None, None, :]


@triton.jit
def make_sample_range(TILE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, TILE.samples)[:, None, None, None, None].to(tl.int64)


@triton.jit
def divide_index(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    return index // size, index % size


@triton.jit
def clamp_index(index: tl.tensor, size: tl.tensor) -> tl.tuple:
    return tl.minimum(index, size - 1), index < size


@triton.jit
def locate_samples(group: tl.tensor, batch_size: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A group's first sample, and a mask. The last group moves back, so that it fits the batch."""
    first = tl.minimum(group * TILE.samples, batch_size - TILE.samples).to(tl.int64)
    return first, first + make_sample_range(TILE) >= group * TILE.samples


@triton.jit
def locate_inputs(
    group: tl.tensor, lane: tl.tensor, size: tl.tensor, TILE: tl.constexpr
) -> tl.tuple:
    register = tl.arange(0, TILE.inputs)[None, :, None, None, None]
    return clamp_index((group * TILE.inputs + register) * TILE.input_lanes + lane, size)


@triton.jit
def locate_u(
    sample: tl.tensor,
    index: tl.tensor,
    row: tl.tensor,
    q_block: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The offsets, in vectors of 4 floats. Constants come last, to become immediate operands."""
    stride: tl.constexpr = SHAPE.inputs * SHAPE.rows
    offsets = sample * (SHAPE.q_blocks * stride) + (index * SHAPE.rows + row)
    return offsets + (make_sample_range(TILE) * SHAPE.q_blocks + q_block) * stride


@triton.jit
def locate_w(
    output: tl.tensor,
    index: tl.tensor,
    p_block: tl.tensor,
    q_block: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    stride: tl.constexpr = SHAPE.types * SHAPE.p_blocks
    offsets = output.to(tl.int64) * (SHAPE.q_blocks * 4 * stride) + (
        index * SHAPE.p_blocks + p_block
    )
    return offsets + (tl.arange(0, 4)[None, None, :, None, None] + q_block * 4) * stride


@triton.jit
def locate_x(
    sample: tl.tensor, output: tl.tensor, chunk: tl.tensor, SHAPE: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    stride: tl.constexpr = SHAPE.rows * SHAPE.p_blocks
    offsets = (sample * SHAPE.outputs + output) * stride + chunk
    return offsets + make_sample_range(TILE) * (SHAPE.outputs * stride)


@triton.jit
def locate_c(
    sample: tl.tensor,
    output: tl.tensor,
    index: tl.tensor,
    LENGTH: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The offsets, in floats."""
    offsets = (sample * SHAPE.outputs + output) * LENGTH + (index if LENGTH > 1 else index * 0)
    return offsets + make_sample_range(TILE) * (SHAPE.outputs * LENGTH)


@triton.jit
def load_u(
    u: tl.tensor,
    sample: tl.tensor,
    index: tl.tensor,
    row: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    tiles: tl.tuple = ()
    for q_block in tl.static_range(SHAPE.q_blocks):
        tiles += (load_vectors(u, locate_u(sample, index, row, q_block, SHAPE, TILE)),)
    return tiles


@triton.jit
def load_w(
    w: tl.tensor, output: tl.tensor, index: tl.tensor, p_block: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    if SHAPE.types < SHAPE.inputs:
        index %= SHAPE.types
    tiles: tl.tuple = ()
    for q_block in tl.static_range(SHAPE.q_blocks):
        tiles += (load_vectors(w, locate_w(output, index, p_block, q_block, SHAPE)),)
    return tiles


@triton.jit
def load_c(
    c: tl.tensor,
    sample: tl.tensor,
    output: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    LENGTH: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    offsets = locate_c(sample, output, index, LENGTH, SHAPE, TILE)
    return tl.where(mask, tl.reshape(tl.load(c + tl.ravel(offsets)), offsets.shape), 0.0)


@triton.jit
def load_x(
    x: tl.tensor,
    sample: tl.tensor,
    output: tl.tensor,
    chunk: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    return swap_block_axes(load_vectors(x, locate_x(sample, output, chunk, SHAPE, TILE)))


# Memory is accessed through flattened tensors. With five axes, the order in which the compiler
# assigns them to threads would depend on Triton's version.


@triton.jit
def load_vectors(base: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The 4 floats at each offset, along the q axis."""
    vectors = tl.load(base + tl.ravel(offsets)[:, None] * 4 + tl.arange(0, 4)[None, :])
    shape: tl.constexpr = offsets.shape[0], offsets.shape[1], offsets.shape[2], offsets.shape[4], 4
    return tl.permute(tl.reshape(vectors, shape), (0, 1, 2, 4, 3))


@triton.jit
def store_vectors(base: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    pointers = base + tl.ravel(offsets)[:, None] * 4 + tl.arange(0, 4)[None, :]
    vectors = tl.reshape(tl.permute(values, (0, 1, 2, 4, 3)), pointers.shape)
    tl.store(pointers, vectors, tl.ravel(tl.broadcast_to(mask, offsets.shape))[:, None])


@triton.jit
def swap_block_axes(tile: tl.tensor) -> tl.tensor:
    return tl.permute(tile, (0, 1, 3, 2, 4))
