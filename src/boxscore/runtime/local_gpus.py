"""This machine's GPUs, read from the NVIDIA driver because importing torch takes seconds."""

import ctypes
import uuid
from functools import cache
from typing import NamedTuple


class Gpu(NamedTuple):
    uuid: str
    """A value for `CUDA_VISIBLE_DEVICES`."""
    memory_bytes: int


@cache
def list_local_gpus() -> list[Gpu]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` allows, or an empty list without a working driver."""
    if not (driver := _load_driver()):
        return []
    count, device, memory_bytes = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    identifier = ctypes.create_string_buffer(16)
    driver.cuDeviceGetCount(ctypes.byref(count))
    gpus = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device)
        driver.cuDeviceGetUuid(identifier, device)
        parent_uuid = identifier.raw
        driver.cuDeviceGetUuid_v2(identifier, device)  # differs only for a MIG instance
        prefix = "GPU" if identifier.raw == parent_uuid else "MIG"
        gpus.append(Gpu(f"{prefix}-{uuid.UUID(bytes=identifier.raw)}", memory_bytes.value))
    return gpus


def get_driver_version() -> int:
    """Return the latest CUDA version that the driver supports, such as 13000, or 0 without a driver."""
    version = ctypes.c_int()
    if driver := _load_driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _load_driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None
