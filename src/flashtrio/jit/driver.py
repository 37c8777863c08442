"""Loading and launching through the CUDA driver. The caller has made the device current."""

import ctypes
import functools

from cuda.bindings import driver as cuda

from .cache import cached_cubin
from .compiler import Program, checked

# torch's default stream has the handle 0, which cuda-bindings can be set to read as each thread's own default stream.
LEGACY_STREAM = 1


class Kernel:
    """A function loaded on the current device, which takes one struct by value."""

    def __init__(self, program: Program, name: str, threads: int, shared_bytes: int) -> None:
        self.name, self.threads, self.shared_bytes = name, threads, shared_bytes
        doing = f"loading {name}"
        self._module = checked(cuda.cuModuleLoadData(cached_cubin(program)), doing)
        self._function = checked(cuda.cuModuleGetFunction(self._module, name.encode()), doing)
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(self._function, limit, shared_bytes), doing)

    def launch(self, blocks: int, argument: bytes, stream: int, overlaps: bool = False) -> None:
        """With `overlaps` it is a programmatic dependent launch, which cuda_common/base.cuh explains."""
        pointer = ctypes.c_char_p(argument)
        config = _launch_config(blocks, self.threads, self.shared_bytes, stream or LEGACY_STREAM, overlaps)
        launched = cuda.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0)
        if launched[0]:
            checked(launched, f"launching {self.name}")


@functools.lru_cache(maxsize=1024)
def _launch_config(blocks: int, threads: int, shared_bytes: int, stream: int, overlaps: bool) -> cuda.CUlaunchConfig:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, cuda.CUstream(stream)
    if overlaps:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def tensor_map(address: int, sizes: tuple[int, ...], byte_strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    """A TMA map over 16-bit elements, innermost axis first, with zeros out of bounds.

    The rows of the box have 64 or 128 bytes, and are swizzled at that width.
    """
    encoded = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(sizes),
        address,
        [cuda.cuuint64_t(size) for size in sizes],
        [cuda.cuuint64_t(stride) for stride in byte_strides],
        [cuda.cuuint32_t(size) for size in box],
        [cuda.cuuint32_t(1)] * len(sizes),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[0]}B"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    described = checked(encoded, f"describing a tensor of sizes {sizes} and strides {byte_strides} to TMA")
    return ctypes.string_at(described.getPtr(), 128)


@functools.cache
def stream_counter(device: int, stream: int) -> int:
    """The address of a zeroed 32-bit word for the kernels of one stream. Each must leave it at zero."""
    doing = f"allocating a counter on device {device}"
    address = checked(cuda.cuMemAlloc(4), doing)
    checked(cuda.cuMemsetD32Async(address, 0, 1, stream or LEGACY_STREAM), doing)
    return int(address)
