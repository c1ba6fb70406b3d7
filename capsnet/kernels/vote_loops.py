"""One Numba loop nest for all sums over votes and their gradients. The votes stay in the L1 cache.

All of these are derivatives of a *term*, which `backends/base.py` defines.

Legend:
    B, b    sample                      u            [B, D, I]       input poses
    I, i    input capsule               w            [J, O, D, I]    weight
    J, j    output capsule              c            [B, J, I]       factor per input
    D, d    element of an input pose    x, center    [B, J, O]       factor and center per element
    O, o    element of a vote           grad_NAME    the derivative with respect to NAME

I is the last axis of every array that has it, and a SIMD vector holds a *tile* of consecutive
inputs. So the votes, `grad_u` and `grad_w` are matrix products whose elements are vectors. A
*strip* is a range of tiles, a *group* is a range of samples, and a *task* is one strip of one
group. Inside the kernels, each array is an address, and 0 stands for an absent one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .lanes import (
    LANE_COUNT,
    as_vectors,
    broadcast_float,
    load_vector,
    make_zero_vector,
    store_vector,
    sum_each_vector,
)
from .loops import BLOCK_SIZE, get_aligned_address, jit, multiply_matrices, run_tasks

CHUNK_SAMPLES = 128  # samples that share one load of the weights
VOTE_SAMPLES = 8  # samples whose votes are held at a time, for `LANE_COUNT` elements of a vote
MAX_TASK_COUNT = 24  # each task has its own output, so that no sum depends on the thread count
MIN_PARALLEL_PRODUCTS = 1 << 21  # below this, waking the threads costs more than it saves

Term = tuple[Tensor | None, Tensor | None, Tensor | None]  # c, x and center


def compute_derivatives(
    names: set[str], u: Tensor, w: Tensor, terms: Sequence[Term]
) -> dict[str, Tensor]:
    """Differentiate terms. All tensors must be contiguous and float32.

    Args:
        names: Any of `c`, `x` and `center`, to differentiate the first term; or both `u` and `w`,
            to differentiate the sum of all terms.
        u: `[B, D, I]`.
        w: `[J, O, D, I]`.
        terms: Each is c `[B, J, I]`, x `[B, J, O]` and center `[B, J, O]`. The center is None in a
            linear term, and a factor may be None if no requested derivative depends on it.

    Returns:
        The derivative for each of `names`, in the shape of that tensor.
    """
    batch_size, input_dim, input_count = u.shape
    output_count, output_dim = w.shape[:2]
    strip_count = min(math.ceil(input_count / LANE_COUNT), MAX_TASK_COUNT)
    group_count = min(MAX_TASK_COUNT // strip_count, math.ceil(batch_size / CHUNK_SAMPLES))
    shapes = {  # sums over inputs have a partial sum per strip, and those over samples per group
        "c": (batch_size, output_count, input_count),
        "x": (strip_count, batch_size, output_count, output_dim),
        "center": (strip_count, batch_size, output_count, output_dim),
        "u": u.shape,
        "w": (group_count, *w.shape),
    }
    results = {name: u.new_empty(shape) for name, shape in shapes.items() if name in names}
    tensors = u, w, *map(results.get, shapes), *(tensor for term in terms for tensor in term)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    sizes = batch_size, input_dim, input_count, output_count, output_dim, strip_count, group_count
    job = np.array([*sizes, *addresses], np.intp)
    thread_count = torch.get_num_threads() if batch_size * w.numel() >= MIN_PARALLEL_PRODUCTS else 1
    run_tasks(_process_tasks, _process_in_parallel, job, strip_count * group_count, thread_count)
    for name in names & {"x", "center", "w"}:
        partials = results[name]
        results[name] = partials.sum(0) if len(partials) > 1 else partials[0]
    return results


@jit(parallel=True)
def _process_in_parallel(job: Any, task_count: int, worker_count: int) -> None:
    for worker in numba.prange(worker_count):
        first_task = task_count * int(worker) // worker_count
        end_task = task_count * (int(worker) + 1) // worker_count
        _process_tasks(job, first_task, end_task)


@jit()
def _process_tasks(job: Any, first_task: int, end_task: int) -> None:
    batch_size, input_dim, input_count, output_count, output_dim, strip_count, group_count = job[:7]
    tile_count = -(-input_count // LANE_COUNT)
    pitch = -(-input_dim // BLOCK_SIZE) * BLOCK_SIZE
    vector_count = 2 * (CHUNK_SAMPLES + LANE_COUNT) * pitch + 2 * VOTE_SAMPLES * LANE_COUNT
    buffer = np.zeros((vector_count + 1) * LANE_COUNT, np.float32)
    scratch = get_aligned_address(buffer)
    for task in range(first_task, end_task):
        strip, group = divmod(task, group_count)
        group_start = batch_size * group // group_count
        group_end = batch_size * (group + 1) // group_count
        first_tile = tile_count * strip // strip_count
        end_tile = tile_count * (strip + 1) // strip_count
        for first_sample in range(group_start, group_end, CHUNK_SAMPLES):
            for tile in range(first_tile, end_tile):
                partial_offsets = (
                    strip * batch_size * output_count * output_dim,
                    group * output_count * output_dim * input_dim * input_count,
                )
                is_first = tile == first_tile, first_sample == group_start
                i = tile * LANE_COUNT
                sample_count = min(CHUNK_SAMPLES, group_end - first_sample)
                _process_tile(
                    job, scratch, pitch, i, first_sample, sample_count, partial_offsets, is_first
                )
    buffer[0] = 0  # keeps `scratch` valid: Numba frees an array after its last use


@jit()
def _process_tile(
    job: Any,
    scratch: int,
    pitch: int,
    i: int,
    first_sample: int,
    sample_count: int,
    partial_offsets: Any,
    is_first: Any,
) -> None:
    """Process the tile that starts at input `i`, for `sample_count` samples from `first_sample`.

    In `scratch`, the D axis is padded to `pitch`, and results in the padding are never read.
    `partial_offsets` locates this task's partial sums over inputs and over samples. `is_first` says
    for each whether this call initializes it.
    """
    (
        _, input_dim, input_count, output_count, output_dim, _, _,
        u, w, grad_c, grad_x, grad_center, grad_u, grad_w,
    ) = job[:14]  # fmt: skip
    terms = job[14:]
    remaining_inputs = input_count - i
    needs_votes = grad_c or grad_x or grad_center or terms[2::3].any()

    # `scratch` holds u and grad_u [CHUNK_SAMPLES, pitch], w and grad_w [LANE_COUNT, pitch], and
    # the votes and their gradient [VOTE_SAMPLES, LANE_COUNT]. Each element is a vector.
    grad_u_start = CHUNK_SAMPLES * pitch
    w_start = 2 * CHUNK_SAMPLES * pitch
    votes_start = 2 * (CHUNK_SAMPLES + LANE_COUNT) * pitch
    grad_votes_start = votes_start + VOTE_SAMPLES * LANE_COUNT
    u_tile = as_vectors(scratch, 0)
    grad_u_tile = as_vectors(scratch, grad_u_start)
    w_tile = as_vectors(scratch, w_start)
    grad_w_tile = as_vectors(scratch, w_start + LANE_COUNT * pitch)
    votes = as_vectors(scratch, votes_start)
    grad_votes = as_vectors(scratch, grad_votes_start)
    layout = input_dim, pitch, input_count, remaining_inputs

    _load_rows(u_tile, u, first_sample * input_dim * input_count + i, sample_count, layout)
    for j in range(output_count):
        for o0 in range(0, output_dim, LANE_COUNT):
            o_count = min(LANE_COUNT, output_dim - o0)
            w_offset = (j * output_dim + o0) * input_dim * input_count + i
            _load_rows(w_tile, w, w_offset, o_count, layout)
            for b0 in range(0, sample_count, VOTE_SAMPLES):
                b_count = min(VOTE_SAMPLES, sample_count - b0)
                u_rows = as_vectors(scratch, b0 * pitch)
                grad_u_rows = as_vectors(scratch, grad_u_start + b0 * pitch)
                if needs_votes:  # votes[b,o] = Σ_d u[b,d] w[o,d]
                    sizes = b_count, o_count, input_dim
                    strides = LANE_COUNT, pitch, 1, 1, pitch
                    multiply_matrices(votes, u_rows, w_tile, sizes, strides, False)
                for b in range(b_count):
                    row = (first_sample + b0 + b) * output_count + j
                    spans = row * input_count + i, remaining_inputs, row * output_dim + o0, o_count
                    vote = as_vectors(scratch, votes_start + b * LANE_COUNT)
                    grad_vote = as_vectors(scratch, grad_votes_start + b * LANE_COUNT)
                    if grad_u:
                        _compute_vote_gradient(grad_vote, vote, terms, spans)
                    else:  # `grad_vote` is free to serve as a temporary
                        grads = grad_c, grad_x, grad_center
                        overwrites = o0 == 0, is_first[0]
                        _accumulate_factor_gradients(
                            grad_vote, vote, terms, spans, grads, partial_offsets[0], overwrites
                        )
                if grad_u:
                    # grad_u[b,d] += Σₒ grad_votes[b,o] w[o,d]
                    sizes = b_count, input_dim, o_count
                    u_strides = pitch, LANE_COUNT, 1, pitch, 1
                    multiply_matrices(grad_u_rows, grad_votes, w_tile, sizes, u_strides, j + o0 > 0)
                    # grad_w[o,d] += Σ_b grad_votes[b,o] u[b,d]
                    sizes = o_count, input_dim, b_count
                    w_strides = pitch, 1, LANE_COUNT, pitch, 1
                    multiply_matrices(grad_w_tile, grad_votes, u_rows, sizes, w_strides, b0 > 0)
            if grad_w:
                grad_w_offset = partial_offsets[1] + w_offset
                _store_rows(grad_w_tile, grad_w, grad_w_offset, o_count, layout, is_first[1])
    if grad_u:
        u_offset = first_sample * input_dim * input_count + i
        _store_rows(grad_u_tile, grad_u, u_offset, sample_count, layout, True)


@jit(forceinline=True)
def _accumulate_factor_gradients(
    temporary: Any,
    vote: Any,
    term: Any,
    spans: Any,
    grads: Any,
    partial_offset: int,
    overwrites: Any,
) -> None:
    """Add the contribution of `vote`, for one sample and output, to the gradients in `grads`.

    `overwrites` says whether to initialize the sum over elements, and the sums over inputs.
    """
    c, x, center = term[0], term[1], term[2]
    c_offset, remaining_inputs, x_offset, o_count = spans
    grad_c, grad_x, grad_center = grads
    c_vector = load_vector(c, c_offset, remaining_inputs) if c else make_zero_vector()
    if center:
        for o in range(o_count):
            deviation = vote[o] - broadcast_float(center, x_offset + o)
            vote[o] = deviation * deviation
            temporary[o] = c_vector * deviation
        if grad_center:
            half = sum_each_vector(temporary) * load_vector(x, x_offset, o_count)
            offset = partial_offset + x_offset
            _add_vector(
                grad_center, offset, o_count, make_zero_vector() - half - half, overwrites[1]
            )
    if grad_c:
        total = make_zero_vector()
        for o in range(o_count):
            total += broadcast_float(x, x_offset + o) * vote[o]
        _add_vector(grad_c, c_offset, remaining_inputs, total, overwrites[0])
    if grad_x:
        for o in range(LANE_COUNT):
            temporary[o] = c_vector * vote[o]
        offset = partial_offset + x_offset
        _add_vector(grad_x, offset, o_count, sum_each_vector(temporary), overwrites[1])


@jit(forceinline=True)
def _compute_vote_gradient(grad_vote: Any, vote: Any, terms: Any, spans: Any) -> None:
    """Differentiate the sum of `terms` with respect to `vote`, for one sample and output."""
    c_offset, remaining_inputs, x_offset, o_count = spans
    for o in range(LANE_COUNT):
        grad_vote[o] = make_zero_vector()
    for k in range(0, len(terms), 3):
        c_vector = load_vector(terms[k], c_offset, remaining_inputs)
        x, center = terms[k + 1], terms[k + 2]
        if center:
            c_vector += c_vector
            for o in range(o_count):
                grad_vote[o] += (
                    c_vector
                    * broadcast_float(x, x_offset + o)
                    * (vote[o] - broadcast_float(center, x_offset + o))
                )
        else:
            for o in range(o_count):
                grad_vote[o] += c_vector * broadcast_float(x, x_offset + o)


@jit(forceinline=True)
def _load_rows(tile: Any, address: int, start: int, row_count: int, layout: Any) -> None:
    """Copy one tile of an array `[rows, D, I]` to `tile`, which is `[rows, pitch]` vectors."""
    input_dim, pitch, input_count, remaining_inputs = layout
    for row in range(row_count):
        for d in range(input_dim):
            offset = start + (row * input_dim + d) * input_count
            tile[row * pitch + d] = load_vector(address, offset, remaining_inputs)


@jit(forceinline=True)
def _store_rows(
    tile: Any, address: int, start: int, row_count: int, layout: Any, overwrite: bool
) -> None:
    """The reverse of `_load_rows`. It adds to the array unless `overwrite` is true."""
    input_dim, pitch, input_count, remaining_inputs = layout
    for row in range(row_count):
        for d in range(input_dim):
            offset = start + (row * input_dim + d) * input_count
            _add_vector(address, offset, remaining_inputs, tile[row * pitch + d], overwrite)


@jit(forceinline=True)
def _add_vector(address: int, start: int, count: int, vector: Any, overwrite: bool) -> None:
    total = vector if overwrite else vector + load_vector(address, start, count)
    store_vector(address, start, count, total)
