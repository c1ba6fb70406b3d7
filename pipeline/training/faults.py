"""Distinguishes machine faults, which are retried, from errors of the trial itself."""

import errno
import re

from pipeline.errors import MachineError

# Excludes missing files and denied permissions, which a retry does not fix.
MACHINE_ERRNOS = {
    *(errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ESTALE, errno.ENOMEM),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EADDRINUSE),
}
# Matched by name, because the driver does not import torch. Running out of GPU memory is retried,
# because other processes may have taken the memory of a shared GPU.
TORCH_ERROR_NAMES = {"DistError", "AcceleratorError", "OutOfMemoryError"}
# PyTorch has no exception types for these two cases, so they are matched by message.
KERNEL_BUG_PATTERN = re.compile("device-side assert|illegal memory access|misaligned address")
GLOO_ERROR_PATTERN = re.compile(
    r"gloo.*(Connection (closed|reset)|Timed out|(Read|Write) error)", re.I | re.S
)


def is_machine_fault(error: BaseException) -> bool:
    """Return whether `error`, or its chain of causes, is a hardware, storage or network failure."""
    if isinstance(error, MachineError | ConnectionError | TimeoutError):
        return True
    if isinstance(error, OSError) and error.errno in MACHINE_ERRNOS:
        return True
    if TORCH_ERROR_NAMES & {base.__name__ for base in type(error).__mro__}:
        return not KERNEL_BUG_PATTERN.search(str(error))
    if isinstance(error, RuntimeError) and GLOO_ERROR_PATTERN.search(str(error)):
        return True
    return error.__cause__ is not None and is_machine_fault(error.__cause__)
