"""Holds what the kernels share: the CPU's vector units, a matrix multiplication's inner loop, and the exponential."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from embedstore.models.kernels.language import F32, I8, I16, I32, Array, Value, Variable, instruction, loop


@dataclass(frozen=True)
class VectorUnits:
    """Describes a CPU's vector instructions, and emits the right ones for it."""

    lanes: int  # of 32 bits. AVX-512 has 32 registers of 16 lanes, and AVX2 has 16 of 8.
    vnni: bool  # whether one instruction multiplies small integers and adds them to a sum

    @staticmethod
    @functools.cache
    def of_this_cpu() -> "VectorUnits":
        from llvmlite.binding import get_host_cpu_features

        if torch.backends.cpu.get_cpu_capability() == "AVX512":
            return VectorUnits(16, bool(get_host_cpu_features().get("avx512vnni")))
        return VectorUnits(8, bool(get_host_cpu_features().get("avxvnni")))

    def add_int8(self, sums: Value, unsigned: Value, signed: Value) -> Value:
        """Adds to each lane the four products of its bytes. Without VNNI, two of them must fit in 16 bits."""
        if self.vnni:
            return instruction(f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", sums, sums, unsigned, signed)
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        ones = sums.bits_as(I16, 2 * self.lanes).like(1)
        pairs = instruction(name, ones, unsigned.bits_as(I8, 4 * self.lanes), signed.bits_as(I8, 4 * self.lanes))
        return self.add_int16(sums, pairs, ones)

    def add_int16(self, sums: Value, left: Value, right: Value) -> Value:
        """Adds to each lane the two products of its halves."""
        if self.vnni:
            return instruction(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", sums, sums, left, right)
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return sums + instruction(name, sums, left.bits_as(I16, 2 * self.lanes), right.bits_as(I16, 2 * self.lanes))


def multiply_tile(
    out: list[Array],
    left: list[Array],
    right: Array,
    stride: int,
    depth: Value | int,
    initial: list[Value],
    add_products: Callable[[Value, Value, Value], Value],
) -> None:
    """Computes out[y][x] = initial[x] + the sum over k of left[y][k] * right[k * stride + x].

    `out` and `left` hold the address of each row. The sums stay in registers until the end.
    """
    lanes = initial[0].lanes
    sums = [[Variable(vector) for vector in initial] for _ in left]  # [rows of the tile, vectors of a row]
    for k in loop(depth):
        right_vectors = [right[k * stride + n * lanes, lanes] for n in range(len(initial))]
        for left_row, row_sums in zip(left, sums, strict=True):
            broadcast = left_row[k].repeated(lanes)
            for right_vector, total in zip(right_vectors, row_sums, strict=True):
                total.value = add_products(total.value, broadcast, right_vector)
    for out_row, row_sums in zip(out, sums, strict=True):
        for n, total in enumerate(row_sums):
            out_row[n * lanes] = total.value


def exp(x: Value) -> Value:
    """Computes e^x to within 0.006%, from -60 to 60. Beyond that it is constant, so no product becomes subnormal."""
    # e^x = 2^power = 2^(the nearest integer) * e^remainder
    power = (x * math.log2(math.e)).at_least(-86.0).at_most(86.0)
    exponent = (power + 127.5).to(I32)  # the nearest integer plus 127, as a float's exponent field holds it
    remainder = (power - (exponent.to(F32) - 127.0)) * math.log(2)
    series = remainder * (1 / 24) + 1 / 6  # Taylor's, by Horner's rule
    for coefficient in (0.5, 1.0, 1.0):
        series = series * remainder + coefficient
    power_of_two = (exponent * (1 << 23)).bits_as(F32, x.lanes)
    return series * power_of_two
