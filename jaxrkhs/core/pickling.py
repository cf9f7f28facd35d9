"""Users' code in pickles. `pickle` stores only the name of a function or class, and a lambda has none."""

import copy
import dataclasses
import dis
import importlib.util
import io
import marshal
import pickle
import platform
import sys
import types
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import cloudpickle
import equinox as eqx
import jax

from .errors import Refusal

WITHOUT_CODE = "rk.save and rk.load store a solution without its code."

# A class is known by a token, so that it is defined once in a process, however many pickles hold it.
_CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "kw_only", "metadata")


class ByValue:
    """Holds anything. In a pickle it has the code of each function and class that cannot be imported."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "ByValue":
        return ByValue(copy.deepcopy(self.value, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        _Pickler(file := io.BytesIO()).dump(self)
        return _unpickle, (file.getvalue(), jax.__version__)


def _unpickle(data: bytes, version: str) -> ByValue:
    """A user's code may hold any of JAX's objects, whose insides change between its versions."""
    try:
        return pickle.loads(data)
    except Exception as error:
        if version == jax.__version__ or isinstance(error, Refusal):
            raise
        raise Refusal(
            f"This pickle holds code of yours that does not load ({type(error).__name__}: {error}). It was "
            f"made with JAX {version}, and this is {jax.__version__}. Load it with that version, and with "
            f"any modules of yours that it names. {WITHOUT_CODE}"
        ) from error


def _code(data: bytes, magic: bytes, version: str) -> types.CodeType:
    """The bytecode of another Python would load without complaint, and then crash the process."""
    if magic != importlib.util.MAGIC_NUMBER:
        raise Refusal(
            f"This pickle holds a function of yours, compiled by Python {version}, and this is "
            f"{platform.python_version()}. Load it with that version, or define the function in a module "
            f"that both can import. {WITHOUT_CODE}"
        )
    return marshal.loads(data)


def reduce_by_value(instance: object) -> tuple[Any, ...]:
    """A `__reduce__` for an instance whose class or attributes may be a user's code."""
    return _instance, (ByValue(object.__reduce_ex__(instance, 2)),)


def _instance(reduced: ByValue) -> Any:
    make, arguments, *rest = reduced.value
    instance = make(*arguments)
    if rest and (state := rest[0]) is not None:
        getattr(instance, "__setstate__", vars(instance).update)(state)
    return instance


def is_importable(code: object) -> bool:
    """Whether another process would find this function or class by its name."""
    home = getattr(code, "__module__", "__main__")
    found = None if home == "__main__" else sys.modules.get(home)
    for name in getattr(code, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is code


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is ByValue:
            return ByValue, (value.value,)
        if type(value) is types.CodeType:
            return _code, (marshal.dumps(value), importlib.util.MAGIC_NUMBER, platform.python_version())
        if isinstance(value, type) and issubclass(value, eqx.Module) and not is_importable(value):
            return _reduce_class(value)
        if callable(value) and hasattr(value, "__wrapped__") and is_importable(value):
            return value.__qualname__  # Such as jax.nn.relu, whose own pickle would be a copy.
        return super().reducer_override(value)


def code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of each function that it defines."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from code_within(inner)


def imported_packages(value: Any) -> set[str]:
    """Those whose code a pickle of the value would name, and not hold."""
    modules: set[str] = set()

    class Noting(_Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, types.ModuleType):
                modules.add(part.__name__)
            elif isinstance(part, types.CodeType):
                steps = (step for code in code_within(part) for step in dis.get_instructions(code))
                modules.update(step.argval for step in steps if step.opname == "IMPORT_NAME")
            elif callable(part) and is_importable(part):
                modules.add(part.__module__)
            return super().reducer_override(part)

    Noting(io.BytesIO()).dump(value)
    return {name.partition(".")[0] for name in modules}


def _reduce_class(cls: Any) -> tuple[Any, ...]:
    """cloudpickle fills in a class after creating it, which would register a pytree without any fields."""
    token = next((token for token, known in _CLASSES.items() if known is cls), None) or uuid.uuid4().hex
    _CLASSES[token] = cls
    generated = {"_abc_impl", *["__init__"] * cls.__dataclass_params__.init}
    written = lambda name, value: not name.startswith("__") or isinstance(value, types.FunctionType)
    body = {name: v for name, v in vars(cls).items() if name not in generated and written(name, v)}
    body |= {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    options = lambda f: {k: v for k in _FIELD_OPTIONS if (v := getattr(f, k)) is not dataclasses.MISSING}
    fields = {field.name: options(field) for field in dataclasses.fields(cls)}
    return _define_class, (token, cls.__name__, cls.__bases__, body, fields)


def _define_class(
    token: str, name: str, bases: tuple[type, ...], body: dict[str, Any], fields: dict[str, dict[str, Any]]
) -> type:
    if (cls := _CLASSES.get(token)) is None:
        body = body | {key: dataclasses.field(**options) for key, options in fields.items()}
        body["__annotations__"] = dict.fromkeys(fields, Any)
        cls = _CLASSES[token] = types.new_class(name, bases, exec_body=lambda space: space.update(body))
    return cls
