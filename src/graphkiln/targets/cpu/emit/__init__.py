"""A small typed layer that writes LLVM IR, so that a kernel reads like its algorithm."""

from graphkiln.targets.cpu.emit.function import Function, Unit, Variable
from graphkiln.targets.cpu.emit.pointers import SCALAR, Lanes, Pointer
from graphkiln.targets.cpu.emit.values import Int, Val

__all__ = ["SCALAR", "Function", "Int", "Lanes", "Pointer", "Unit", "Val", "Variable"]
