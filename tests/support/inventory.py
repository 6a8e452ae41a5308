"""What must be true of any inventory, whatever the store was doing when it was taken."""

import os

import msgspec

import tensorlib as tl
from tensorlib._core import protocol


def checked(usage):
    """The service counts `used` apart from the parts, so their sum is a test of both."""
    assert len(usage.parts) == 9
    assert sum(part.size for part in usage.parts.values()) == usage.used, usage
    for part in usage.parts.values():
        sizes = [owner.size for owner in part.largest]
        assert sizes == sorted(sizes, reverse=True)
        assert (sum(sizes) + part.rest_size, len(sizes) + part.rest_count) == (
            part.size,
            part.count,
        )
        assert part.rest_count >= 0
        assert 0 <= part.rest_size <= part.rest_count * min(sizes, default=part.size)
    return usage


def without_holders(connection):
    """For `Link.run`. It saves the pass over /proc, in a test that asks a thousand times."""
    size = connection.call(protocol.GetUsage(10))
    return msgspec.msgpack.decode(os.pread(connection.fd(), size, 0), type=tl.Usage)
