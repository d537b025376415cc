"""Which chip this machine has.

torch_npu's own query initialises the current device, which is device 0 on every rank until the job has set its own.
"""

import ctypes
import functools
import re
from collections.abc import Callable

_FAMILIES = {"A2": r"Ascend910B\d", "A3": r"Ascend910_93", "950": r"Ascend(950|910_95)"}
# A bare "Ascend910B" is a grade of the first 910, not an A2.
_WITHOUT_MOE_OPERATORS = r"Ascend310|Ascend910(Pro|Premium)?[AB]?$"


def soc_name() -> str:
    """The runtime's name for the chip, such as "Ascend910B3". Empty if it finds none."""
    return (_query()() or b"").decode()


@functools.cache
def _query() -> Callable[[], bytes | None]:
    query = ctypes.CDLL("libascendcl.so").aclrtGetSocName
    query.restype = ctypes.c_char_p
    return query


def family() -> str | None:
    """The chip as "A2", "A3" or "950"; None for any other."""
    return _family_of(soc_name())


@functools.cache
def _family_of(name: str) -> str | None:
    return next((key for key, pattern in _FAMILIES.items() if re.match(pattern, name)), None)


def require_moe_operators() -> None:
    name = soc_name()
    if re.match(_WITHOUT_MOE_OPERATORS, name):
        raise RuntimeError(f"the chip is an {name}, and CANN's MoE operators need an Atlas A2 or later.")
