"""Looking into nests of tuples, lists, dicts and dataclasses."""

import dataclasses

import torch


def children(value):
    """The parts of a container by key, field or index, or None for a leaf."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def _joined(path, key):
    return f"{path}.{key}" if path else str(key)


def tensors(value, path=""):
    """Each tensor by its dotted name, without its subclass."""
    if isinstance(value, torch.Tensor):
        return {path: value.as_subclass(torch.Tensor)}
    parts = children(value) or {}
    return {name: leaf for key, part in parts.items() for name, leaf in tensors(part, _joined(path, key)).items()}


def outline(value):
    """Everything about a nest but its tensors' numbers."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, tuple(value.shape), getattr(value, "meta", None)
    parts = children(value)
    return value if parts is None else (type(value), [(key, outline(part)) for key, part in parts.items()])


def mapped(function, arguments, path=""):
    """Arguments with `function(name, tensor)` in place of each tensor."""
    if isinstance(arguments, torch.Tensor):
        return function(path, arguments)
    if (parts := children(arguments)) is None:
        return arguments
    parts = {key: mapped(function, part, _joined(path, key)) for key, part in parts.items()}
    if isinstance(arguments, dict):
        return parts
    return type(arguments)(parts.values()) if type(arguments) in (list, tuple) else type(arguments)(**parts)


def split(arguments):
    """The positional arguments and the keywords."""
    positional = tuple(value for key, value in arguments.items() if isinstance(key, int))
    return positional, {key: value for key, value in arguments.items() if isinstance(key, str)}


def call(model, arguments):
    """Run on copies, since some models write into their input."""
    positional, keywords = split(mapped(lambda _, tensor: tensor.clone(), arguments))
    return model(*positional, **keywords)
