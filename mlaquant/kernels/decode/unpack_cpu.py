"""Numba intrinsics that unpack the eight weights at an index of an array into one SIMD vector, unscaled."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mlaquant.kernels.simd import FLOATS, LANES, VECTOR, WORDS

_WORD = ir.IntType(32)
_SIGN = -(2**31)


def _splat(value: int) -> Any:
    return WORDS([value] * LANES)


def _reader(stored: Any, convert: Callable[[Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.gep(builder.bitcast(data, stored.as_pointer()), [arguments[1]])
        return convert(builder, builder.load(address, align=1))

    @intrinsic
    def read(typing: Any, array: Any, index: Any = None) -> Any:
        return VECTOR(array, types.intp), generate

    return read


def _nibbles(builder: Any, word: Any) -> Any:
    """Each lane has its own nibble lowest, and the later ones above it."""
    first = builder.insert_element(WORDS(ir.Undefined), word, _WORD(0))
    return builder.lshr(builder.shuffle_vector(first, first, _splat(0)), WORDS(list(range(0, 32, 4))))


def _signed(builder: Any, sizes: Any, codes: Any, width: int) -> Any:
    signs = builder.and_(builder.shl(codes, _splat(32 - width)), _splat(_SIGN))
    return builder.bitcast(builder.or_(builder.bitcast(sizes, WORDS), signs), FLOATS)


def _e2m1(builder: Any, word: Any) -> Any:
    codes, table, sizes = _nibbles(builder, word), FLOATS([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]), FLOATS(None)
    places = builder.and_(codes, _splat(7))
    for lane in map(_WORD, range(LANES)):  # LLVM makes one permutation of these
        size = builder.extract_element(table, builder.extract_element(places, lane))
        sizes = builder.insert_element(sizes, size, lane)
    return _signed(builder, sizes, codes, 4)


def _int4(builder: Any, word: Any) -> Any:
    return builder.sitofp(builder.sub(builder.and_(_nibbles(builder, word), _splat(15)), _splat(8)), FLOATS)


def _int8(builder: Any, stored: Any) -> Any:
    return builder.sitofp(builder.sub(builder.zext(stored, WORDS), _splat(128)), FLOATS)


def _e4m3(builder: Any, stored: Any) -> Any:
    codes = builder.zext(stored, WORDS)
    sizes = builder.and_(codes, _splat(127))
    normal = builder.bitcast(builder.shl(builder.add(sizes, _splat(120 << 3)), _splat(20)), FLOATS)
    small = builder.fmul(builder.sitofp(sizes, FLOATS), FLOATS([2.0**-9] * LANES))
    values = builder.select(builder.icmp_signed(">", sizes, _splat(7)), normal, small)
    values = builder.select(builder.icmp_signed("==", sizes, _splat(127)), FLOATS([float("nan")] * LANES), values)
    return _signed(builder, values, codes, 8)


def _bf16(builder: Any, stored: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(stored, WORDS), _splat(16)), FLOATS)


e2m1, int4 = _reader(_WORD, _e2m1), _reader(_WORD, _int4)
int8, e4m3 = (_reader(ir.VectorType(ir.IntType(8), LANES), convert) for convert in (_int8, _e4m3))
bf16 = _reader(ir.VectorType(ir.IntType(16), LANES), _bf16)
