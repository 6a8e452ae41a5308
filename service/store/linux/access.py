"""Who may enter a store's directory."""

import errno
import os
import struct

from tensorlib._core.errors import AccessDenied

_ACL = "system.posix_acl_access"
_OWNER, _OWNING_GROUP, _GROUP, _MASK, _OTHERS = 0x01, 0x04, 0x08, 0x10, 0x20
_NOBODY = 0xFFFFFFFF


def admit(directory: int, groups: set[int]) -> None:
    """Open the store's top directory to these groups alone. It is the gate to all within it."""
    is_ours = os.geteuid() == 0 or groups <= {os.getegid(), *os.getgroups()}
    if not groups or (len(groups) == 1 and is_ours):
        if groups:
            os.fchown(directory, -1, *groups)
        try:
            os.removexattr(directory, _ACL)
        except OSError as error:
            if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP):
                raise
        os.fchmod(directory, 0o750 if groups else 0o700)
        return
    # A mode has room for one group, and only for one of our own.
    entries = [
        (_OWNER, 7, _NOBODY),
        (_OWNING_GROUP, 0, _NOBODY),
        *((_GROUP, 5, group) for group in sorted(groups)),
        (_MASK, 5, _NOBODY),
        (_OTHERS, 0, _NOBODY),
    ]
    packed = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:  # over the old one, so that readers are not shut out during a restart
        os.setxattr(directory, _ACL, packed)
    except OSError as error:
        raise AccessDenied(
            f"cannot give these groups access with an ACL ({error.strerror}); use one group, "
            "and run the service as a member of it"
        ) from None
