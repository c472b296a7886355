"""Vector values for the CPU: the operators and functions of `kernels.lanes`, lowered to LLVM vector instructions.

LLVM splits the vectors to fit the processor, so every kernel is vectorised, whatever its control flow.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, overload_method, register_model

from drmime.backends.numba_compat import get_or_insert_function, insert_instruction, register_typing
from drmime.kernels import lanes
from drmime.kernels.lanes import LANES

_INT32 = ir.IntType(32)
_IOTA = ir.Constant(ir.VectorType(_INT32, LANES), list(range(LANES)))
_ALL_LANES = ir.Constant(ir.VectorType(ir.IntType(1), LANES), [1] * LANES)


class Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"{element}x{LANES}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.element).get_value_type(), LANES))


class _CoreGroup(types.Dummy):
    """The work group of one CPU core."""


register_model(_CoreGroup)(models.OpaqueModel)
_BOOLEANS, _INTEGERS, _FLOATS = Vector(types.boolean), Vector(types.int32), Vector(types.float32)


def _get_common_type(*operands: Any) -> Vector:
    """The widest vector among the operands; a scalar counts only where it promotes integers to floats."""
    elements = {operand.element for operand in operands if isinstance(operand, Vector)}
    if types.float64 in elements:
        return Vector(types.float64)
    if types.float32 in elements or any(isinstance(operand, types.Float) for operand in operands):
        return _FLOATS
    return _BOOLEANS if all(operand in (_BOOLEANS, types.boolean) for operand in operands) else _INTEGERS


def _convert_value(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    vector = context.get_value_type(target)
    if not isinstance(source, Vector):
        scalar = context.cast(builder, value, source, target.element)
        first = builder.insert_element(vector(ir.Undefined), scalar, _INT32(0))
        return builder.shuffle_vector(first, first, ir.Constant(_IOTA.type, None))
    source_element, target_element = source.element, target.element
    if source_element == target_element:
        return value
    if isinstance(source_element, types.Float):
        if not isinstance(target_element, types.Float):
            return builder.fptosi(value, vector)
        return (builder.fpext if target_element.bitwidth > source_element.bitwidth else builder.fptrunc)(value, vector)
    if isinstance(target_element, types.Float):
        return (builder.sitofp if source_element == types.int32 else builder.uitofp)(value, vector)
    return (builder.zext if target_element == types.int32 else builder.trunc)(value, vector)


def _define_vector_function(functions: list[Any], arity: int, result: Callable[..., Any]) -> Callable[[Any], Any]:
    """Overload `functions` for vector arguments: `result` infers the type, and the decorated function emits the IR."""

    def infer_result(*arguments: Any) -> Any:
        applies = len(arguments) == arity and any(isinstance(argument, Vector) for argument in arguments)
        return result(*arguments) if applies else None

    def register(emit: Any) -> Any:
        for function in functions:
            register_typing(function, infer_result)
            for pattern in range(1, 2**arity):
                operand_types = [Vector if pattern >> position & 1 else types.Any for position in range(arity)]
                lower_builtin(function, *operand_types)(emit)
        return emit

    return register


def _convert_operands(context: Any, builder: Any, operand_types: Any, values: Any, target: Vector) -> list[Any]:
    return [
        _convert_value(context, builder, value, value_type, target)
        for value_type, value in zip(operand_types, values, strict=True)
    ]


def _call_intrinsic(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, prototype, name), arguments)


def _get_type_suffix(element: Any) -> str:
    return f"v{LANES}{'f' if isinstance(element, types.Float) else 'i'}{element.bitwidth}"


def _define_arithmetic(name: str, on_integers: str, on_floats: str = "") -> None:
    @_define_vector_function([getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")], 2, _get_common_type)
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        a, b = _convert_operands(context, builder, sig.args, values, sig.return_type)
        if isinstance(sig.return_type.element, types.Float):
            return getattr(builder, on_floats)(a, b, flags=("contract",))
        return getattr(builder, on_integers)(a, b)


def _define_comparison(function: Any, symbol: str) -> None:
    @_define_vector_function([function], 2, lambda a, b: _BOOLEANS)
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        common = _get_common_type(*sig.args)
        compare = builder.fcmp_ordered if isinstance(common.element, types.Float) else builder.icmp_signed
        return compare(symbol, *_convert_operands(context, builder, sig.args, values, common))


for _row in (
    ("add", "add", "fadd"),
    ("sub", "sub", "fsub"),
    ("mul", "mul", "fmul"),
    ("truediv", "", "fdiv"),
    ("and", "and_"),
    ("or", "or_"),
    ("xor", "xor"),
    ("lshift", "shl"),
    ("rshift", "lshr"),
):
    _define_arithmetic(*_row)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_comparison(getattr(operator, _name), _symbol)


@_define_vector_function([operator.neg], 1, _get_common_type)
def _emit_negate(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    return builder.fneg(values[0])


@_define_vector_function([abs], 1, _get_common_type)
def _emit_abs(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    return _call_intrinsic(
        builder, f"llvm.fabs.{_get_type_suffix(sig.return_type.element)}", values[0].type, list(values)
    )


@_define_vector_function([lanes.sqrt], 1, _get_common_type)
def _emit_sqrt(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    return _call_intrinsic(
        builder, f"llvm.sqrt.{_get_type_suffix(sig.return_type.element)}", values[0].type, list(values)
    )


@_define_vector_function([lanes.where], 3, lambda condition, a, b: _get_common_type(a, b))
def _emit_where(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    condition = _convert_value(context, builder, values[0], sig.args[0], _BOOLEANS)
    return builder.select(condition, *_convert_operands(context, builder, sig.args[1:], values[1:], sig.return_type))


@_define_vector_function([lanes.any_lane], 1, lambda flags: types.boolean)
def _emit_any_lane(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    bits = builder.bitcast(values[0], ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@_define_vector_function([lanes.sum_lanes], 1, lambda vector: vector.element)
def _emit_sum_lanes(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    vector, width = values[0], LANES
    while width := width // 2:
        shuffle_masks = (
            ir.Constant(ir.VectorType(_INT32, width), list(range(start, start + width))) for start in (0, width)
        )
        vector = builder.fadd(*(builder.shuffle_vector(vector, vector, shuffle_mask) for shuffle_mask in shuffle_masks))
    return builder.extract_element(vector, _INT32(0))


@_define_vector_function([lanes.broadcast_like], 2, lambda value, constant: value)
@_define_vector_function([lanes.to_float], 1, lambda value: _FLOATS)
@_define_vector_function([lanes.to_int], 1, lambda value: _INTEGERS)
def _emit_cast(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    return _convert_value(context, builder, values[-1], sig.args[-1], sig.return_type)


@_define_vector_function([lanes.float_from_bits], 1, lambda word: _FLOATS)
@_define_vector_function([lanes.bits_of_float], 1, lambda value: _INTEGERS)
def _emit_bitcast(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    return builder.bitcast(values[0], context.get_value_type(sig.return_type))


def _get_data_pointer(context: Any, builder: Any, value_type: Any, array: Any) -> Any:
    return context.make_array(value_type)(context, builder, array).data


def _get_loaded_type(array: Any) -> Vector:
    return Vector(array.dtype) if isinstance(array.dtype, types.Float) else _INTEGERS


def _gather_as(context: Any, builder: Any, sig: Any, values: Any, element: Any) -> Any:
    """LLVM's gather takes a vector of addresses, which llvmlite cannot derive from one base by itself."""
    base = _get_data_pointer(context, builder, sig.args[0], values[0])
    stored = context.get_data_type(sig.args[0].dtype)
    addresses = _Addresses(builder.block, stored, base, values[1])
    insert_instruction(builder, addresses)
    vector = context.get_value_type(Vector(element))
    name = f"llvm.masked.gather.{_get_type_suffix(element)}.v{LANES}p0"
    return _call_intrinsic(builder, name, vector, [addresses, _INT32(1), _ALL_LANES, vector(None)])


class _Addresses(ir.Instruction):
    def __init__(self, block: Any, element: Any, base: Any, indices: Any) -> None:
        super().__init__(block, ir.VectorType(base.type, LANES), "getelementptr", [base, indices])
        self.element = element

    def descr(self, buffer: list[str]) -> None:
        operands = ", ".join(f"{operand.type} {operand.get_reference()}" for operand in self.operands)
        buffer.append(f"getelementptr {self.element}, {operands}\n")


@_define_vector_function([lanes.gather], 2, lambda array, index: _get_loaded_type(array))
def _emit_gather(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    stored = sig.args[0].dtype
    return _convert_value(
        context, builder, _gather_as(context, builder, sig, values, stored), Vector(stored), sig.return_type
    )


@_define_vector_function([lanes.gather_bytes], 2, lambda array, index: _INTEGERS)
def _gather_bytes(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    return _gather_as(context, builder, sig, values, types.int32)


@_define_vector_function([lanes.gather_eight_bytes], 2, lambda array, index: types.UniTuple(_INTEGERS, 2))
def _gather_eight_bytes(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    words = builder.bitcast(_gather_as(context, builder, sig, values, types.int64), ir.VectorType(_INT32, 2 * LANES))
    shuffle_masks = (ir.Constant(_IOTA.type, list(range(first, 2 * LANES, 2))) for first in (0, 1))
    return context.make_tuple(
        builder, sig.return_type, [builder.shuffle_vector(words, words, shuffle_mask) for shuffle_mask in shuffle_masks]
    )


def _get_vector_pointer(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    """A vector pointer to consecutive elements of the first argument, from the index in the second."""
    first = context.cast(builder, values[1], sig.args[1], types.intp)
    pointer = builder.gep(_get_data_pointer(context, builder, sig.args[0], values[0]), [first])
    return builder.bitcast(pointer, context.get_value_type(Vector(sig.args[0].dtype)).as_pointer())


@_define_vector_function([lanes.store_bytes], 4, lambda array, first, word, width: types.void)
def _store_bytes(context: Any, builder: Any, sig: Any, values: Any) -> Any:
    pointer = _get_vector_pointer(context, builder, sig, values)
    all_bytes = builder.bitcast(values[2], ir.VectorType(ir.IntType(8), 4 * LANES))
    for width in range(1, 5):
        shuffle_masks = [4 * lane + byte for lane in range(LANES) for byte in range(width)]
        with builder.if_then(builder.icmp_signed("==", values[3], values[3].type(width))):
            selected_bytes = builder.shuffle_vector(
                all_bytes, all_bytes, ir.Constant(ir.VectorType(_INT32, len(shuffle_masks)), shuffle_masks)
            )
            builder.store(selected_bytes, builder.bitcast(pointer, selected_bytes.type.as_pointer()), align=1)
    return context.get_dummy_value()


@intrinsic
def _load_vector(typing: Any, array: Any, first: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        loaded = builder.load(_get_vector_pointer(context, builder, sig, values), align=1)
        return _convert_value(context, builder, loaded, Vector(array.dtype), sig.return_type)

    return _get_loaded_type(array)(array, first), emit


@intrinsic
def _duplicate_lanes(typing: Any, vector: Any, odd: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        shuffle_masks = (ir.Constant(_IOTA.type, [(lane + skip) // 2 for lane in range(LANES)]) for skip in (1, 0))
        return builder.select(
            values[1], *(builder.shuffle_vector(values[0], values[0], shuffle_mask) for shuffle_mask in shuffle_masks)
        )

    return vector(vector, types.boolean), emit


@intrinsic
def _store_vector(typing: Any, array: Any, first: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        stored = _convert_value(context, builder, values[2], value, Vector(array.dtype))
        builder.store(stored, _get_vector_pointer(context, builder, sig, values), align=1)

    return types.void(array, first, value), emit


@intrinsic
def _scatter_add(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        data = _get_data_pointer(context, builder, array, values[0])
        addends = _convert_value(context, builder, values[2], value, Vector(array.dtype))
        add = builder.fadd if isinstance(array.dtype, types.Float) else builder.add
        for lane in map(_INT32, range(LANES)):
            pointer = builder.gep(data, [builder.extract_element(values[1], lane)])
            builder.store(add(builder.load(pointer), builder.extract_element(addends, lane)), pointer)

    return types.void(array, index, value), emit


@intrinsic
def _append_lanes(typing: Any, items: Any, value: Any, selected: Any) -> Any:
    """Stores every lane and increments the count for selected ones, so `items` needs one spare element."""

    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        data = _get_data_pointer(context, builder, items, values[0])
        count = builder.fptosi(builder.load(data), _INT32)
        for lane in map(_INT32, range(LANES)):
            builder.store(builder.extract_element(values[1], lane), builder.gep(data, [builder.add(count, _INT32(1))]))
            count = builder.add(count, builder.zext(builder.extract_element(values[2], lane), _INT32))
        builder.store(builder.sitofp(count, ir.FloatType()), data)

    return types.void(items, value, selected), emit


@intrinsic
def _prefetch_element(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, sig: Any, values: Any) -> Any:
        address = builder.gep(_get_data_pointer(context, builder, array, values[0]), [values[1]])
        to_read, into_every_cache, as_data = map(_INT32, (0, 3, 1))
        _call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), [address, to_read, into_every_cache, as_data])

    return types.void(array, types.intp), emit


@intrinsic
def _make_lane_indices(typing: Any) -> Any:
    return _INTEGERS(), lambda context, builder, sig, values: _IOTA


register_typing(lanes.get_core_group, lambda: _CoreGroup("core"))
lower_builtin(lanes.get_core_group)(lambda context, builder, sig, values: context.get_dummy_value())


def _define_method(name: str, body: Callable[..., Any]) -> None:
    overload_method(_CoreGroup, name, jit_options={"forceinline": True})(wraps(body)(lambda *arguments: body))


_define_method("each", lambda group, count: range(0, count, LANES))
_define_method("each_single", lambda group, count: range(count))
_define_method("lanes", lambda group: LANES)
_define_method("indices", lambda group, first: _make_lane_indices() + first)
_define_method("load", lambda group, array, first: _load_vector(array, first))
_define_method(
    "load_twice", lambda group, array, first: _duplicate_lanes(_load_vector(array, first >> 1), first & 1 == 1)
)
_define_method("store", lambda group, array, first, value: _store_vector(array, first, value))
_define_method("add", lambda group, array, index, value: _scatter_add(array, index, value))
_define_method("append", lambda group, items, value, selected: _append_lanes(items, value, selected))
_define_method("prefetch", lambda group, array, index: _prefetch_element(array, index))
_define_method("sync", lambda group: None)
