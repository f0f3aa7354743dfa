"""How kernels are started, and how each overlaps the one before it.

From Hopper on, a kernel may start while its predecessors still run. Until it calls `await_inputs` it may only read
what no kernel of this step writes: weights, the row table, earlier keys and values. It must write nothing.
"""
# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton 3.5, which torch 2.9 brings, has no such option and raises at once.
_LENIENT = {} if triton.__version__.startswith("3.5.") else {"ignore_errors": True}


@triton.jit
def admit_successor(OVERLAP: tl.constexpr):
    """Only light kernels call this early: a successor that waits holds registers and shared memory."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()
    admit_successor(OVERLAP)


class Launcher:
    def __init__(self, device: torch.device) -> None:
        self._overlap = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
        self._compile_only = False

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **named: Any) -> None:
        named = {"OVERLAP": self._overlap, "launch_pdl": self._overlap, **named}
        kernel.run(*arguments, grid=grid, warmup=self._compile_only, **named)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside, kernels are not run but compiled, on all cores. One that fails says so when it is launched."""
        self._compile_only = True
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool, **_LENIENT):
                yield
        finally:
            self._compile_only = False
