"""List the public interface of the mmreplay that is imported, one name to a line.

    python -m tests.releases.interface > tests/releases/interface.txt

`interface.txt` lists the present interface, so write it again when you add a name or a parameter.
`interface-1.txt` and `interface-2.txt` list what those releases documented. They were made from the releases'
own code, and are never made again.
"""

import dataclasses
import importlib
import inspect

import click

import mmreplay as mr
from mmreplay._cli import command
from mmreplay.types import Pick, View

MODULES = {
    "mmreplay": "numpy",
    "mmreplay.types": "numpy",
    "mmreplay.errors": "numpy",
    "mmreplay.formats": "numpy",
    "mmreplay.integrations.gymnasium": "gymnasium",
    "mmreplay.integrations.jax": "jax",
    "mmreplay.integrations.pettingzoo": "pettingzoo",
    "mmreplay.integrations.sb3": "stable_baselines3",
    "mmreplay.integrations.torch": "torch",
    "mmreplay.integrations.torchrl": "torchrl",
    "mmreplay.integrations.ray": "ray",
    "mmreplay.presets": "stable_baselines3",
}
"""Each public module, with the library that it needs."""

MADE_BY_CALLS = {"Buffer", "Task", "Imported", "Exported", "ShardedTask", "ShardedWriter"}
"""The classes outside `mmreplay.types` whose constructors are private."""

SPECIAL_METHODS = ("__contains__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("mmreplay")


def exports(module):
    """Return the module's public objects by name."""
    names = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
    return {name: getattr(module, name) for name in names}


def members(kind):
    """Return a class's public methods and properties by name, except those that another library declares."""
    if issubclass(kind, (View, Pick)):
        return {}  # Their methods are private.
    ours = {name for base in kind.__mro__ if is_ours(base) for name in vars(base)}
    theirs = {name for base in kind.__mro__ if not is_ours(base) for name in vars(base)}
    found = {name: getattr(kind, name, None) for name in sorted(ours - theirs) if not name.startswith("_")}
    return {name: value for name, value in found.items() if callable(value) or isinstance(value, property)}


def has_public_signature(module_name, name, value):
    """Whether users call the exported `value` themselves."""
    if not callable(value) or not is_ours(value) or module_name == "mmreplay.types" or name in MADE_BY_CALLS:
        return False
    return not (inspect.isclass(value) and issubclass(value, BaseException))


def parameters(function):
    """Return the parameters that a caller sees."""
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]


def signature_text(function):
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters(function)]))


def describe_class(name, kind):
    """Yield the lines for a class's members. An error has a line for each class that catches it."""
    if issubclass(kind, BaseException):
        yield from (f"{name} is {base.__name__}" for base in kind.__mro__[1:-3])
        return
    for key, member in members(kind).items():
        yield f"{name}.{key}{signature_text(member) if callable(member) else ''}"
        if isinstance(member, property) and member.fset:
            yield f"{name}.{key} can be set"
    yield from (f"{name}.{key}" for key in SPECIAL_METHODS if is_ours(getattr(kind, key, None)))
    if dataclasses.is_dataclass(kind) and not issubclass(kind, (View, Pick)):
        yield from (f"{name}.{each.name}" for each in dataclasses.fields(kind) if each.name[0] != "_")
    yield from (f"{name}.{key}" for key in getattr(kind, "_fields", ()) if issubclass(kind, tuple))


def describe_commands():
    """Yield a line for each command with its arguments, and one for each of its options."""
    for name, each in command.commands.items():
        arguments = [param.name.upper() for param in each.params if isinstance(param, click.Argument)]
        yield " ".join(["mmreplay:command", name, *arguments])
        for option in each.params:
            if isinstance(option, click.Option):
                yield from (f"mmreplay:command {name} {flag}" for flag in option.opts)


def describe(module_name):
    """Yield the lines for one public module, such as `mmreplay:Task.resize(capacity)`."""
    for name, value in exports(importlib.import_module(module_name)).items():
        signature = signature_text(value) if has_public_signature(module_name, name, value) else ""
        yield f"{module_name}:{name}{signature}"
        if inspect.isclass(value) and is_ours(value):
            yield from describe_class(f"{module_name}:{name}", value)
    if module_name == mr.__name__:
        yield from sorted(describe_commands())


if __name__ == "__main__":
    print(*(line for module_name in MODULES for line in describe(module_name)), sep="\n")
