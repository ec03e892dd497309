"""Patches and unpatches each fix around the real imports. Arguments: the steps that precede the imports."""

import functools
import importlib
import importlib.util
import json
import os
import sys
import types

import safe_ml

FRAMEWORKS = ("numpy", "tensorflow", "tensorflow_io", "keras", "mxnet", "torch", "jax", "ray")
PACKAGE = os.path.dirname(safe_ml.__file__)


def our_layers(value):
    """Each of our functions that a call to this attribute would pass through."""
    while value is not None:
        kind = type(value)
        if kind in (staticmethod, classmethod, types.MethodType):
            value = value.__func__
        elif kind in (property, functools.partial):
            value = value.fget if kind is property else value.func
        elif kind is types.FunctionType and value.__code__.co_filename.startswith(PACKAGE):
            yield value
            value = getattr(value, "__wrapped__", None)
        else:
            return


def wrappers():
    """Count our functions among the attributes of the frameworks' modules and classes."""
    modules = [each for name, each in list(sys.modules.items()) if each and name.startswith(FRAMEWORKS)]
    members = [value for each in modules for value in getattr(each, "__dict__", {}).values()]
    classes = {id(value): value for value in members if issubclass(type(value), type)}
    members += [value for each in classes.values() for value in vars(each).values()]
    return len({layer for value in members for layer in our_layers(value)})


def states():
    return {name: status.state for name, status in safe_ml.status().items()}


for step in sys.argv[1:]:
    getattr(safe_ml, step)()
was_on = sys.argv[-1] == "patch"
safe_ml.patch(only="mxnet-import")  # Or MXNet might not import at all.
installed = {name: importlib.import_module(name) for name in FRAMEWORKS if importlib.util.find_spec(name)}
if "tensorflow" in installed:
    assert installed["tensorflow"].keras.Model
at_import, layers_at_import = states(), wrappers()

safe_ml.patch(strict=True)
all_on, layers = states(), wrappers()
assert layers and layers_at_import == (layers if was_on else 0), (layers_at_import, layers)
assert at_import == all_on or not was_on, (at_import, all_on)
import safe_ml.autopatch

assert wrappers() == layers, "a second way in added a layer"

alone = {}
for name in all_on:
    safe_ml.unpatch()
    assert wrappers() == 0, f"something outlasted unpatch(), before {name}"
    safe_ml.patch(only=name, strict=True)
    alone[name], once = states()[name], wrappers()
    assert once == 0 or alone[name] == "applied", name
    assert {state for other, state in states().items() if other != name} == {"disabled"}, name
    safe_ml.patch(only=name, strict=True)
    assert wrappers() == once, name
safe_ml.unpatch()
safe_ml.patch(strict=True)
assert wrappers() == layers, (wrappers(), layers)
print(json.dumps({"all on": all_on, "alone": alone}))
print("DONE")
