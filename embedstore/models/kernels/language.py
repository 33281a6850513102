"""Defines just enough of a language to write CPU kernels in Python, in the manner of Triton.

A kernel's function runs once, on symbols, and what it does to them is recorded as LLVM code. So a `for` over `range`
is unrolled, a `for` over `loop` stays a loop, and an `if` can depend only on keyword arguments. LLVM comes in a wheel
and takes a tenth of a second for a kernel, where torch.compile needs a C++ compiler and a minute.

Instructions are recorded in the order in which Python evaluates them, so moving an expression changes the kernel.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir

F32 = ir.FloatType()
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
ADDRESS = ir.PointerType()
TYPES = {torch.float32: F32, torch.uint8: I8, torch.int32: I32}

# A kernel's one parameter is an array of I64: the next task to take, the number of tasks, and then the arguments.
TASK_COUNT_SLOT = 1
FIRST_ARGUMENT_SLOT = 2

_compiling = threading.Lock()
_builder: Any = None  # the ir.IRBuilder of the kernel that is being recorded


def _operator(for_floats: str, for_integers: str) -> Callable[["Value", "Value | float"], "Value"]:
    """Returns a method for an arithmetic operator, given LLVM's names for it."""

    def apply(left: "Value", right: "Value | float") -> "Value":
        if left.element == F32:
            return Value(getattr(_builder, for_floats)(left.ir, left.like(right).ir, flags=["contract"]))
        return Value(getattr(_builder, for_integers)(left.ir, left.like(right).ir))

    return apply


class Value:
    """Stands for a number, or a vector of them. A number on the right of an operator is repeated in every lane."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)  # 0 for a scalar
        self.element = getattr(value.type, "element", value.type)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__ = _operator("fsub", "sub")
    __truediv__ = __floordiv__ = _operator("fdiv", "sdiv")
    __mod__ = _operator("frem", "srem")

    def like(self, other: "Value | float") -> "Value":
        """Returns `other` as a value with as many lanes as this one."""
        if not isinstance(other, Value):
            other = Value(self.element(other))
        if self.lanes and not other.lanes:
            return other.repeated(self.lanes)
        return other

    def repeated(self, lanes: int) -> "Value":
        """Returns a vector with this scalar in every lane."""
        undefined = _vector_type(self.element, 1)(None)
        one_lane = Value(_builder.insert_element(undefined, self.ir, I32(0)))
        return one_lane.shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int]) -> "Value":
        """Returns a vector of the lanes that `order` lists."""
        mask = _vector_type(I32, len(order))(list(order))
        return Value(_builder.shuffle_vector(self.ir, self.ir, mask))

    def to(self, element: Any) -> "Value":
        """Converts each lane to another type. A float loses its fraction."""
        if element == F32:
            convert = _builder.sitofp
        elif self.element == F32:
            convert = _builder.fptosi
        else:
            convert = _builder.trunc
        return Value(convert(self.ir, _vector_type(element, self.lanes)))

    def bits_as(self, element: Any, lanes: int) -> "Value":
        """Reads the same bits as a vector of another type."""
        return Value(_builder.bitcast(self.ir, _vector_type(element, lanes)))

    def at_least(self, other: "Value | float") -> "Value":
        """Returns the larger of the two in each lane. NaN stays NaN."""
        return self._replace_where("<", self.like(other))

    def at_most(self, other: "Value | float") -> "Value":
        """Returns the smaller of the two in each lane. NaN stays NaN."""
        return self._replace_where(">", self.like(other))

    def inverse(self) -> "Value":
        return self.like(1.0) / self

    def sqrt(self) -> "Value":
        """Returns the square root of a scalar."""
        return instruction("llvm.sqrt.f32", self, self)

    def reduced(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines all the lanes into a scalar, by folding the vector in half again and again."""
        if self.lanes <= 1:
            return Value(_builder.extract_element(self.ir, I32(0)))
        half = self.lanes // 2
        low = self.shuffled(range(half))
        high = self.shuffled(range(half, self.lanes))
        return combine(low, high).reduced(combine)

    def _replace_where(self, comparison: str, other: "Value") -> "Value":
        """Takes `other` in the lanes where `self <comparison> other` holds."""
        compare = _builder.fcmp_ordered if self.element == F32 else _builder.icmp_signed
        condition = compare(comparison, self.ir, other.ir)
        return Value(_builder.select(condition, other.ir, self.ir))


class Array:
    """Stands for a place in memory. `array[n]` is one element, and `array[n, lanes]` the vector that starts there.

    `array + n` is the place n elements further on, as with a pointer in C.
    """

    def __init__(self, address: Any, element: Any) -> None:
        self._address = address
        self._element = element

    def __add__(self, offset: Value | int) -> "Array":
        return Array(_builder.gep(self._address, [_index(offset)], source_etype=self._element), self._element)

    def __getitem__(self, key: Value | int | tuple[Value | int, int]) -> Value:
        offset, lanes = key if isinstance(key, tuple) else (key, 0)
        return Value(_builder.load((self + offset)._address, typ=_vector_type(self._element, lanes), align=1))

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        _builder.store(value.ir, (self + offset)._address, align=1)


class Variable:
    """Holds what one turn of a `loop` hands to the next. It ends up in a register."""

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
    """Returns a constant vector."""
    return Value(_vector_type(F32, len(values))([float(value) for value in values]))


def scratch(element: Any, count: int) -> Array:
    """Allocates an array on the thread's stack."""
    with _builder.goto_entry_block():
        place = _builder.alloca(element, I64(count))
    place.align = 64
    place.type = ADDRESS
    return Array(place, element)


def loop(stop: Value | int, step: int = 1) -> Iterator[Value]:
    """Records a loop over `range(0, stop, step)`. In Python, the body runs once."""
    counter = Variable(Value(I64(0)))
    test, body, after = (_builder.append_basic_block() for _ in range(3))
    _builder.branch(test)
    _builder.position_at_end(test)
    _builder.cbranch(_builder.icmp_signed("<", counter.value.ir, _index(stop)), body, after)
    _builder.position_at_end(body)
    yield counter.value
    counter.value += step
    _builder.branch(test)
    _builder.position_at_end(after)


def instruction(name: str, like: Value, *operands: Value) -> Value:
    """Calls one of LLVM's intrinsics, whose result has the type of `like`."""
    signature = ir.FunctionType(like.ir.type, [operand.ir.type for operand in operands])
    function = _builder.module.globals.get(name) or ir.Function(_builder.module, signature, name)
    return Value(_builder.call(function, [operand.ir for operand in operands]))


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Turns `function(task, *arrays and integers, **constants)` into `function(tasks, *tensors and integers, ...)`.

    That call runs each task below `tasks` on torch's own threads, which take the next task as they become free.
    Tensors must be contiguous. Any positional argument may be None.
    """

    def run(tasks: int, *arguments: torch.Tensor | int | None, **constants: object) -> None:
        kinds: list[Any] = []
        slots = [0, tasks]
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                kinds.append(argument.dtype)
                slots.append(argument.data_ptr())
            else:
                kinds.append(type(argument))
                slots.append(argument or 0)
        with _compiling:
            _, address = _compile(function, tuple(kinds), **constants)
        shared = (ctypes.c_int64 * len(slots))(*slots)
        threads = min(tasks, torch.get_num_threads())
        _openmp_parallel()(ctypes.c_void_p(address), shared, threads, 0)

    return functools.wraps(function)(run)


@functools.cache
def _openmp_parallel() -> Any:
    """Returns the function that runs code on torch's OpenMP threads. A second team would fight them for the cores."""
    return ctypes.CDLL(None).GOMP_parallel


@functools.cache
def _compile(function: Callable[..., None], kinds: tuple[Any, ...], **constants: object) -> tuple[object, int]:
    """Compiles a kernel for these kinds of argument. Returns the owner of the machine code, and the code's address."""
    owner = _to_machine_code(_record(function, kinds, constants))
    return owner, owner.get_function_address(function.__name__)


def _record(function: Callable[..., None], kinds: tuple[Any, ...], constants: dict[str, object]) -> str:
    """Returns the LLVM code that each thread runs: it takes tasks, and does `function` for each, until none is left."""
    global _builder
    entry = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [ADDRESS]), function.__name__)
    _builder = ir.IRBuilder(entry.append_basic_block())
    slots = Array(entry.args[0], I64)
    arguments = [_read_argument(slots, slot, kind) for slot, kind in enumerate(kinds, FIRST_ARGUMENT_SLOT)]
    tasks = slots[TASK_COUNT_SLOT]
    for _ in loop(tasks):
        task = Value(_builder.atomic_rmw("add", entry.args[0], I64(1), "monotonic"))
        for _ in loop((tasks - task).at_most(1)):  # once, unless the tasks have run out
            function(task, *arguments, **constants)
    _builder.ret_void()
    return str(entry.module)


def _read_argument(slots: Array, slot: int, kind: Any) -> Array | Value | None:
    """Returns the symbol for one argument, whose `kind` is a tensor's dtype, `int`, or the type of None."""
    if kind in TYPES:
        return Array(_builder.inttoptr(slots[slot].ir, ADDRESS), TYPES[kind])
    if kind is int:
        return slots[slot]
    return None


def _to_machine_code(llvm_code: str) -> Any:
    """Compiles for this CPU, and returns the execution engine that owns the result."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features, jit=True)
    module = llvm.parse_assembly(llvm_code)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # variables become registers. The loops are already as they should be.
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    owner = llvm.create_mcjit_compiler(module, machine)
    owner.finalize_object()
    return owner


def _vector_type(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes) if lanes else element


def _index(value: Value | int) -> Any:
    return value.ir if isinstance(value, Value) else I64(value)
