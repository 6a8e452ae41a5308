"""What a client is told when the kernel refuses the service a resource."""

import errno
import os

from tensorlib._core.errors import Busy, StoreFull, TensorlibError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)
# These say nothing about the file that the call was for.
TRANSIENT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOLCK, errno.EINTR)


def explain(error: BaseException) -> TensorlibError | None:
    """The error for a client; None if the failure is a fault of the service's own."""
    if isinstance(error, TensorlibError):
        return error
    code = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
    if code in (errno.EMFILE, errno.ENFILE):
        return Busy(
            "the service has no free file descriptor; close some clients, or raise its limit on "
            "open files (ulimit -n, LimitNOFILE)"
        )
    if code in NO_ROOM:
        return StoreFull(
            f"the kernel refused the service ({os.strerror(code)}); delete tensors, or enlarge "
            "the store's tmpfs and the service's memory limit"
        )
    if code == errno.EAGAIN:
        return Busy(
            "the service cannot start a process; try again, or raise its limit on processes"
        )
    if code in TRANSIENT:
        return Busy(f"a system call of the service failed ({os.strerror(code)}); try again")
    return None
