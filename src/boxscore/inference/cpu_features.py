"""The CPU features that decide which of a model's graphs is fastest."""

import platform
from functools import cache
from pathlib import Path

_FEATURES_BY_FLAG = {"avx2": "avx2", "avx512_vnni": "vnni", "avx_vnni": "vnni", "asimddp": "dotprod"}
_CPU_INFO_PATH = Path("/proc/cpuinfo")


@cache
def detect_cpu_features() -> frozenset[str]:
    """Return those of `avx2`, `vnni` (x86) and `dotprod` (Arm) that this machine's CPU has."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return frozenset(["dotprod"])
    try:
        with _CPU_INFO_PATH.open() as cpu_info:
            flags = next((line for line in cpu_info if line.startswith(("flags", "Features"))), "").split()
    except OSError:
        return frozenset()
    return frozenset(_FEATURES_BY_FLAG[flag] for flag in flags if flag in _FEATURES_BY_FLAG)
