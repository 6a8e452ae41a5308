"""A Griffe extension that prepares docstrings and signatures for the reference."""

import re

from griffe import Extension


def either(annotations):
    return " | ".join(dict.fromkeys(map(str, annotations)))


class Reference(Extension):
    def on_instance(self, *, obj, **_):
        """Griffe looks for `>>>` only under the plural heading."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_function(self, *, func, **_):
        """The implementation of an overloaded function says Any, so show its overloads' types."""
        if not func.overloads:
            return
        func.returns = either(each.returns for each in func.overloads)
        for parameter in func.parameters:
            if str(parameter.annotation) == "Any":
                forms = [each.parameters[parameter.name] for each in func.overloads]
                parameter.annotation = either(form.annotation for form in forms)
