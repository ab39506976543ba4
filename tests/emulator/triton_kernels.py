"""Our Triton kernels, run by Triton's interpreter with the parameters that a real launch would get."""

import contextlib
import ctypes
import functools
import importlib
import threading
import types

import ml_dtypes
import numpy as np

from precision_select.device.triton_compiler import Cubin

NUMBERS = {"i32": np.int32, "i64": np.int64, "fp64": np.float64}
one_at_a_time = threading.Lock()


def cubin_of(kernel, capability):
    """The kernel stands for its own code, and later for its module and its function."""
    return Cubin(kernel, 0)


def launch(kernel, programs, parameters):
    import triton.language as tl
    from triton.runtime import interpreter

    addresses = (ctypes.c_void_p * len(kernel.parameters)).from_address(parameters)
    function = getattr(importlib.import_module(kernel.module), kernel.entry)
    with one_at_a_time, interpreting(), np.errstate(all="ignore"):
        arguments = {name: tl.constexpr(value) for name, value in kernel.constants}
        for (name, kind), address in zip(kernel.parameters, addresses, strict=True):
            value = np.frombuffer(ctypes.string_at(address, 8), NUMBERS.get(kind, np.uint64), 1).copy()
            dtype = tl.dtype(kind.lstrip("*").replace("i", "int"))
            dtype = dtype if kind in NUMBERS else tl.pointer_type(dtype)
            arguments[name] = tl.tensor(interpreter.TensorHandle(value, dtype), dtype)
        interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
        for program in range(programs):
            interpreter.interpreter_builder.set_grid_idx(program, 0, 0)
            function(**arguments)


@contextlib.contextmanager
def interpreting():
    """The interpreter replaces parts of Triton, which its compiler needs back afterwards."""
    changes = replacements()
    try:
        for owner, name, _, value in changes:
            setattr(owner, name, value)
        yield
    finally:
        restore(changes)


def restore(changes):
    for owner, name, before, _ in changes:
        delattr(owner, name) if before is None else setattr(owner, name, before)


@functools.cache
def replacements():
    """Each one's owner, name, and values before and after."""
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    builder = interpreter.interpreter_builder
    owners = [tl, tl.core, tl.math, JITFunction, *(x for x in vars(tl.core).values() if isinstance(x, type))]
    before = {owner: dict(vars(owner)) for owner in owners}
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    rewritten = functools.cache(lambda function: interpreter.InterpretedFunction(function).rewrite())
    JITFunction.__call__ = lambda self, *args, **kwargs: rewritten(self.fn)(*args, **kwargs)
    tl.tensor.__index__ = lambda self: self.handle.data.item()
    changes = [
        (owner, name, old.get(name), value)
        for owner, old in before.items()
        for name, value in vars(owner).items()
        if value is not old.get(name)
    ]
    restore(changes)

    # It keeps BF16 values as integers, and its `maximum` lets NaNs through.
    def values(x):
        return (x.data.view(ml_dtypes.bfloat16) if x.dtype.scalar == tl.bfloat16 else x.data).astype("f")

    builder.create_dot = lambda a, b, sums, *_: interpreter.TensorHandle(
        (values(a) @ values(b) + sums.data).astype(sums.data.dtype), sums.dtype.scalar
    )

    def cast(x, dtype, of_triton=builder.cast_impl):
        if tl.bfloat16 not in (x.dtype.scalar, dtype.scalar):
            return of_triton(x, dtype)
        kind = {tl.bfloat16: ml_dtypes.bfloat16, tl.float16: np.float16, tl.float32: np.float32}[dtype.scalar]
        found = values(x).astype(kind)
        return interpreter.TensorHandle(found.view(np.uint16) if dtype.scalar == tl.bfloat16 else found, dtype.scalar)

    def assembly(text, constraints, arguments, *_):
        """We have two: one converts bfloat16 to FP16, and the other sums four squares."""
        if "cvt.rn.f16x2.f32" in text:
            found = cast(arguments[0], tl.float16)
        else:
            assert text.count("fma.rn.bf16x2") == len(arguments) == 4
            found = cast(interpreter.TensorHandle(sum(values(x) ** 2 for x in arguments), tl.float32), tl.bfloat16)
        return types.SimpleNamespace(get_result=lambda _: found)

    builder.cast_impl, builder.create_inline_asm = cast, assembly
    builder.create_maxnumf = lambda a, b: builder.binary_op(a, b, np.fmax)

    # It gives a comparison its operands' type. Once broadcast, that is a mask of numbers, which Triton 3.9 refuses.
    def with_boolean_comparisons(a, b, operation, binary_op=builder.binary_op):
        result = binary_op(a, b, operation)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    builder.binary_op = with_boolean_comparisons
    return changes
