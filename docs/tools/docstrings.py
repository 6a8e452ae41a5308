"""A Griffe extension that has a docstring's `Example:` section shown as Python's console."""

import re

from griffe import Extension


class Examples(Extension):
    """Griffe looks for `>>>` only under the plural heading."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
