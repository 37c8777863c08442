"""Shortcuts in Triton's interpreter that change no result. conftest.py applies them to every test.

Much of the interpreter's time goes on building the same types again for each operation. Triton's own code still
computes and checks every answer here, but only once. A type's name holds its shape and elements, so it serves as a key.
"""

import dataclasses
import functools

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

BUILDER = interpreter.interpreter_builder
BLOCK_TYPES, TENSORS, PATCHED, COMPATIBLE = {}, {}, {}, set()


def remembered(owner, name, key):
    """A shortcut that calls the function once for each key."""
    function, answers = getattr(owner, name), {}

    def answer(*arguments, **options):
        question = key(*arguments, **options)
        if question not in answers:
            answers[question] = function(*arguments, **options)
        return answers[question]

    return owner, name, answer


def init_block_type(self, element_ty, shape, initialise=tl.block_type.__init__):
    key = element_ty.name, type(shape), *[getattr(size, "value", size) for size in shape]
    if key not in BLOCK_TYPES:
        initialise(self, element_ty, shape)
        BLOCK_TYPES[key] = vars(self)
    self.__dict__ = BLOCK_TYPES[key]


def init_tensor(self, handle, type, initialise=tl.tensor.__init__):
    if type.name not in TENSORS:
        initialise(self, None, type)
        TENSORS[type.name] = vars(self)
    self.__dict__ = TENSORS[type.name].copy()
    self.handle = handle


def same_dtype(self, other, equal=tl.dtype.__eq__):
    return self.name == other.name if type(other) is tl.dtype else equal(self, other)


def check_operands(self, left, right, *flags, check=TritonSemantic.binary_op_type_checking_impl):
    """Types that needed neither a cast nor a broadcast once never will."""
    if not (type(left) is type(right) is tl.tensor):
        return check(self, left, right, *flags)
    key = left.type.name, right.type.name, flags
    if key in COMPATIBLE:
        return left, right
    checked = check(self, left, right, *flags)
    if checked[0] is left and checked[1] is right:
        COMPATIBLE.add(key)
    return checked


@functools.cache
def languages_of(function):
    return frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)


def patch_once(function, patch=interpreter._patch_lang):
    """Triton patches its language anew at every call of a device function, where once in a launch will do."""
    languages = languages_of(function)
    if languages not in PATCHED:
        PATCHED[languages] = patch(function)
    return PATCHED[languages]


def launch_afresh(*arguments, _launch=interpreter.GridExecutor.__call__, **options):
    PATCHED.clear()
    return _launch(*arguments, **options)


SHORTCUTS = [  # the owner, the attribute and its new value
    # Triton computes whether each integer operation overflows, for an assertion that is off.
    (BUILDER, "options", dataclasses.replace(BUILDER.options, sanitize_overflow=False)),
    (interpreter, "_patch_lang", patch_once),
    (interpreter.GridExecutor, "__call__", launch_afresh),
    (tl.block_type, "__init__", init_block_type),
    (tl.tensor, "__init__", init_tensor),
    (tl.dtype, "__eq__", same_dtype),
    (TritonSemantic, "binary_op_type_checking_impl", check_operands),
    remembered(interpreter, "_get_np_dtype", lambda dtype: dtype.name),
    remembered(tl.block_type, "with_element_ty", lambda block, dtype: (block.name, dtype.name)),
    remembered(tl.block_type, "to_ir", lambda block, builder: (block.name, builder)),
    remembered(TritonSemantic, "computation_type_impl", lambda _, a, x, b, *flags: (a.name, x, b.name, flags)),
    remembered(TritonSemantic, "scalar_constant", lambda self, value, dtype: (self.builder, repr(value), dtype.name)),
]
