"""Where the C header is installed."""

import os


def get_include() -> str:
    """The folder of `tensorlib.h`, for the `-I` option of a C or C++ compiler.

    Example:
        >>> import os
        >>> os.listdir(tl.get_include())
        ['tensorlib.h']
    """
    return os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "include")
