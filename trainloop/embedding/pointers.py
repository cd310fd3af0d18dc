"""Lets kernels use raw addresses. Unlike arrays, these compile fast and check nothing when they are indexed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def instruction(define: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function for kernels from one that maps argument types to a signature and an emitter of LLVM code."""
    function: Callable[..., Any] = intrinsic(prefer_literal=True)(define)
    return function


@instruction
def pointer(_: Any, address: Any, element: Any) -> Any:
    """``pointer(address, np.int64)`` can be indexed like an array of that type."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


@instruction
def record(_: Any, address: Any, dtype: Any, index: Any) -> Any:
    """``record(address, dtype, i)`` is item ``i`` of an array of a structured dtype, with its fields as attributes."""
    result = dtype.dtype

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start = builder.add(args[0], builder.mul(args[2], args[2].type(result.size)))
        return builder.inttoptr(start, context.get_value_type(result))

    return result(types.int64, dtype, types.int64), emit


@instruction
def take_ticket(_: Any, address: Any) -> Any:
    """Add 1 to the counter at an address and return its old value, which no other thread gets."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], args[0].type.as_pointer())
        return builder.atomic_rmw("add", counter, args[0].type(1), "monotonic")

    return types.int64(types.int64), emit


@instruction
def call_address(_: Any, address: Any) -> Any:
    """Call the C function ``int f(void)`` at an address."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.IntType(32), []).as_pointer()), [])

    return types.int32(types.int64), emit


@instruction
def pick(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A choice between two integers with no branch, for conditions that the processor cannot predict."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        choice = builder.select(*args)
        choice.set_metadata("unpredictable", builder.module.add_metadata([]))
        return choice

    return types.int64(types.boolean, types.int64, types.int64), emit


def call_llvm(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    """Emit a call to one of LLVM's own functions."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, args, fastmath=fastmath)
