"""Just enough of a language to write CPU kernels in Python, in the manner of Triton.

A kernel's function runs once, on symbols, and what it does to them is recorded as LLVM code. So a `for` over `range`
is unrolled, a `for` over `loop` stays a loop, and an `if` can depend only on keyword arguments. LLVM comes in a wheel
and takes a tenth of a second for a kernel, where torch.compile needs a C++ compiler and a minute.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir

F32, I8, I16, I32, I64, ADDRESS = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64)), ir.PointerType()
TYPES = {torch.float32: F32, torch.uint8: I8, torch.int32: I32}

_compiling = threading.Lock()
_code: Any = None  # the ir.IRBuilder of the kernel that is being recorded


def _operator(for_floats: str, for_integers: str) -> Callable[["Value", "Value | float"], "Value"]:
    def apply(left: "Value", right: "Value | float") -> "Value":
        if left.element == F32:
            return Value(getattr(_code, for_floats)(left.ir, left.like(right).ir, flags=["contract"]))
        return Value(getattr(_code, for_integers)(left.ir, left.like(right).ir))

    return apply


class Value:
    """A number, or a vector of them. A number on the right of an operator is repeated in every lane."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)
        self.element = getattr(value.type, "element", value.type)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __truediv__ = __floordiv__ = _operator("fdiv", "sdiv")
    __mod__ = _operator("frem", "srem")

    def like(self, other: "Value | float") -> "Value":
        other = other if isinstance(other, Value) else Value(self.element(other))
        return other.repeated(self.lanes) if self.lanes and not other.lanes else other

    def repeated(self, lanes: int) -> "Value":
        return Value(_code.insert_element(_vector(self.element, 1)(None), self.ir, I32(0))).shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int]) -> "Value":
        return Value(_code.shuffle_vector(self.ir, self.ir, _vector(I32, len(order))(list(order))))

    def to(self, element: Any) -> "Value":
        """A float loses its fraction."""
        convert = _code.sitofp if element == F32 else _code.fptosi if self.element == F32 else _code.trunc
        return Value(convert(self.ir, _vector(element, self.lanes)))

    def bits_as(self, element: Any, lanes: int) -> "Value":
        return Value(_code.bitcast(self.ir, _vector(element, lanes)))

    def at_least(self, other: "Value | float") -> "Value":
        """NaN stays NaN."""
        return self._unless("<", self.like(other))

    def at_most(self, other: "Value | float") -> "Value":
        return self._unless(">", self.like(other))

    def inverse(self) -> "Value":
        return self.like(1.0) / self

    def sqrt(self) -> "Value":
        return instruction("llvm.sqrt.f32", self, self)

    def reduced(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        if not (half := self.lanes // 2):
            return Value(_code.extract_element(self.ir, I32(0)))
        return combine(self.shuffled(range(half)), self.shuffled(range(half, self.lanes))).reduced(combine)

    def _unless(self, comparison: str, other: "Value") -> "Value":
        compare = _code.fcmp_ordered if self.element == F32 else _code.icmp_signed
        return Value(_code.select(compare(comparison, self.ir, other.ir), other.ir, self.ir))


class Array:
    """A place in memory. `array[n]` is one element, and `array[n, lanes]` the vector that starts there."""

    def __init__(self, address: Any, element: Any) -> None:
        self._address, self._element = address, element

    def __add__(self, offset: Value | int) -> "Array":
        return Array(_code.gep(self._address, [_index(offset)], source_etype=self._element), self._element)

    def __getitem__(self, key: Value | int | tuple[Value | int, int]) -> Value:
        offset, lanes = key if isinstance(key, tuple) else (key, 0)
        return Value(_code.load((self + offset)._address, typ=_vector(self._element, lanes), align=1))

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        _code.store(value.ir, (self + offset)._address, align=1)


class Variable:
    """What one turn of a `loop` hands to the next. It ends up in a register."""

    def __init__(self, value: Value) -> None:
        self._place = scratch(value.ir.type, 1)
        self.value = value

    @property
    def value(self) -> Value:
        return self._place[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._place[0] = value


def floats(values: Sequence[float]) -> Value:
    return Value(_vector(F32, len(values))([float(each) for each in values]))


def scratch(element: Any, count: int) -> Array:
    """On the thread's own stack."""
    with _code.goto_entry_block():
        place = _code.alloca(element, I64(count))
    place.align, place.type = 64, ADDRESS
    return Array(place, element)


def loop(stop: Value | int, step: int = 1) -> Iterator[Value]:
    counter = Variable(Value(I64(0)))
    test, body, after = (_code.append_basic_block() for _ in range(3))
    _code.branch(test)
    _code.position_at_end(test)
    _code.cbranch(_code.icmp_signed("<", counter.value.ir, _index(stop)), body, after)
    _code.position_at_end(body)
    yield counter.value
    counter.value += step
    _code.branch(test)
    _code.position_at_end(after)


def instruction(name: str, like: Value, *operands: Value) -> Value:
    """One of LLVM's intrinsics, whose result has the type of `like`."""
    signature = ir.FunctionType(like.ir.type, [each.ir.type for each in operands])
    function = _code.module.globals.get(name) or ir.Function(_code.module, signature, name)
    return Value(_code.call(function, [each.ir for each in operands]))


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """`function(task, *arrays and integers, **constants)` becomes `function(tasks, *tensors and integers, ...)`.

    That call runs each task below `tasks` on torch's own threads, which take the next task as they become free.
    Tensors must be contiguous. Any positional argument may be None.
    """

    def run(tasks: int, *arguments: torch.Tensor | int | None, **constants: object) -> None:
        kinds: tuple[Any, ...] = tuple(
            each.dtype if isinstance(each, torch.Tensor) else type(each) for each in arguments
        )
        numbers = [each.data_ptr() if isinstance(each, torch.Tensor) else each or 0 for each in arguments]
        with _compiling:
            _, address = _compiled(function, kinds, **constants)
        shared = (ctypes.c_int64 * (2 + len(numbers)))(0, tasks, *numbers)
        _openmp()(ctypes.c_void_p(address), shared, min(tasks, torch.get_num_threads()), 0)

    return functools.wraps(function)(run)


@functools.cache
def _openmp() -> Any:
    """That of the runtime which torch has loaded. A second team of threads would fight with torch's for the cores."""
    return ctypes.CDLL(None).GOMP_parallel


@functools.cache
def _compiled(function: Callable[..., None], kinds: tuple[Any, ...], **constants: object) -> tuple[object, int]:
    """What owns the machine code, and its address."""
    global _code
    entry = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [ADDRESS]), function.__name__)
    _code, shared = ir.IRBuilder(entry.append_basic_block()), Array(entry.args[0], I64)
    arguments = [
        Array(_code.inttoptr(shared[n].ir, ADDRESS), TYPES[kind])
        if kind in TYPES
        else shared[n]
        if kind is int
        else None
        for n, kind in enumerate(kinds, 2)
    ]
    for _ in loop(tasks := shared[1]):
        task = Value(_code.atomic_rmw("add", entry.args[0], I64(1), "monotonic"))
        for _ in loop((tasks - task).at_most(1)):  # once, unless the tasks have run out
            function(task, *arguments, **constants)
    _code.ret_void()

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, jit=True)
    module = llvm.parse_assembly(str(entry.module))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables become registers. The loops are already as they should be.
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    owner = llvm.create_mcjit_compiler(module, machine)
    owner.finalize_object()
    return owner, owner.get_function_address(function.__name__)


def _vector(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _index(value: Value | int) -> Any:
    return value.ir if isinstance(value, Value) else I64(value)
