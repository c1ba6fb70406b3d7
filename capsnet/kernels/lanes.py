"""An explicit SIMD vector of `LANE_COUNT` float32 values for Numba.

LLVM maps the vector to the registers that the CPU has. Numba's auto-vectorizer is not enough: it
reloads every operand, because it cannot prove that two arrays do not overlap.

Legend:
    address         the start of a float32 array, as an integer
    start, index    offsets into that array, in floats
    count           the number of valid floats from `start` on, which may exceed `LANE_COUNT`

No access is bounds-checked.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

LANE_COUNT = 16
_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANE_COUNT)
_INT_VECTOR = ir.VectorType(_INT, LANE_COUNT)

intrinsic: Any = extending.intrinsic  # callers omit the first parameter, the typing context


class _VectorType(types.Type):
    """The Numba type of `_VECTOR`."""


_NUMBA_VECTOR = _VectorType("lanes")
_INDEX = types.intp
extending.register_model(_VectorType)(
    lambda manager, numba_type: extending.models.PrimitiveModel(manager, numba_type, _VECTOR)
)


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, LANE_COUNT)(None), value, _INT(0))
    return builder.shuffle_vector(vector, vector, _INT_VECTOR(None))


def _emit_llvm_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, arguments)


def _emit_pointer(builder: Any, address: Any, index: Any, element_type: Any = _VECTOR) -> Any:
    byte_offset = builder.mul(index, index.type(4))
    return builder.inttoptr(builder.add(address, byte_offset), element_type.as_pointer())


def _emit_access(
    builder: Any, address: Any, start: Any, count: Any, emit_unmasked: Any, emit_masked: Any
) -> None:
    """Mask only partial vectors, because a mask doubles the time of a cache miss."""
    pointer = _emit_pointer(builder, address, start)
    is_full = builder.icmp_signed(">=", count, count.type(LANE_COUNT))
    with builder.if_else(is_full, likely=True) as (if_full, if_partial):
        with if_full:
            emit_unmasked(pointer)
            # The next tile continues here, in more rows than the hardware prefetcher tracks.
            next_vector = builder.gep(pointer, [_INT(1)])
            options = _INT(0), _INT(2), _INT(1)  # for reading, moderate locality, data cache
            _emit_llvm_call(builder, "prefetch.p0", ir.VoidType(), next_vector, *options)
        with if_partial:
            counts = _emit_broadcast(builder, builder.trunc(count, _INT))
            mask = builder.icmp_signed("<", _INT_VECTOR(list(range(LANE_COUNT))), counts)
            emit_masked(pointer, _INT(4), mask)


@intrinsic
def load_vector(_: Any, address: Any, start: Any, count: Any) -> Any:
    """Load up to `count` floats from `address[start:]`. The remaining lanes are zero."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = cgutils.alloca_once(builder, _VECTOR)

        def emit_masked(*operands: Any) -> None:
            name = f"masked.load.v{LANE_COUNT}f32.p0"
            builder.store(_emit_llvm_call(builder, name, _VECTOR, *operands, _VECTOR(None)), result)

        def emit_unmasked(pointer: Any) -> None:
            builder.store(builder.load(pointer, align=4), result)

        _emit_access(builder, arguments[0], arguments[1], arguments[2], emit_unmasked, emit_masked)
        return builder.load(result)

    return _NUMBA_VECTOR(_INDEX, _INDEX, _INDEX), generate_code


@intrinsic
def store_vector(_: Any, address: Any, start: Any, count: Any, vector: Any) -> Any:
    """Store up to `count` lanes of `vector` at `address[start:]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def emit_masked(*operands: Any) -> None:
            name = f"masked.store.v{LANE_COUNT}f32.p0"
            _emit_llvm_call(builder, name, ir.VoidType(), arguments[3], *operands)

        def emit_unmasked(pointer: Any) -> None:
            builder.store(arguments[3], pointer, align=4)

        _emit_access(builder, arguments[0], arguments[1], arguments[2], emit_unmasked, emit_masked)

    return types.none(_INDEX, _INDEX, _INDEX, vector), generate_code


@intrinsic
def broadcast_float(_: Any, address: Any, index: Any) -> Any:
    """Load `address[index]` into every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_pointer(builder, arguments[0], arguments[1], _FLOAT)
        return _emit_broadcast(builder, builder.load(pointer))

    return _NUMBA_VECTOR(_INDEX, _INDEX), generate_code


@intrinsic
def make_zero_vector(_: Any) -> Any:
    """Return a vector of zeros."""
    return _NUMBA_VECTOR(), lambda *_: _VECTOR(None)


@intrinsic
def as_vectors(_: Any, address: Any, vector_offset: Any) -> Any:
    """View memory as an array of vectors. `address` must be aligned to the size of a vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.mul(arguments[1], arguments[1].type(LANE_COUNT))
        return _emit_pointer(builder, arguments[0], start)

    return types.CPointer(_NUMBA_VECTOR)(_INDEX, _INDEX), generate_code


@intrinsic
def allocate_registers(_: Any) -> Any:
    """Return an array of 16 vectors, which stays in registers if every index is a constant."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, _VECTOR, 16)

    return types.CPointer(_NUMBA_VECTOR)(), generate_code


@intrinsic
def sum_each_vector(_: Any, vectors: Any) -> Any:
    """Return the vector whose lane k is the sum of `vectors[k]`, for `LANE_COUNT` vectors."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        level = [builder.load(builder.gep(arguments[0], [_INT(k)])) for k in range(LANE_COUNT)]
        while len(level) > 1:  # merge pairs of vectors, halving the partial sums of each
            width = len(level) // 2
            lower = _INT_VECTOR([k for k in range(2 * LANE_COUNT) if k // width % 2 == 0])
            upper = _INT_VECTOR([k for k in range(2 * LANE_COUNT) if k // width % 2 == 1])
            shuffle = builder.shuffle_vector
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [builder.fadd(shuffle(a, b, lower), shuffle(a, b, upper)) for a, b in pairs]
        return level[0]

    return _NUMBA_VECTOR(vectors), generate_code


def _overload_operator(python_operator: Any, instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, a: Any, b: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=("contract",))  # allows FMA

        return _NUMBA_VECTOR(a, b), generate_code

    # The outer lambda receives the operands' types, and returns an implementation if they match.
    extending.overload(python_operator)(
        lambda a, b: (lambda a, b: apply_instruction(a, b)) if a == b == _NUMBA_VECTOR else None
    )


_overload_operator(operator.add, "fadd")
_overload_operator(operator.iadd, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
