"""Looks inside a user's function: what it holds, its random generators and its digest.

`_parts` says what any one value holds, and everything else here follows it. A walk enters the
user's modules and classes, but not those of installed packages, which are full of caches.
"""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import enum
import inspect
import marshal
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, MappingView, Sequence
from contextlib import suppress
from functools import (
    cached_property,  # noqa: TID251
    lru_cache,
    partial,
    reduce,
)
from itertools import chain
from math import inf
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from wdsray.common.generators import generator_types, global_generators

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_PLAIN = (list, tuple, dict, set, frozenset, MappingProxyType)
_CONTAINERS = (*_PLAIN, deque, MappingView)
_CODE = (FunctionType, MethodType, staticmethod, classmethod, type, ModuleType, CodeType)
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")

# Seeds and set_epoch() calls depend on these three, so changing one changes users' batches.
_DIRECT_DEPTH, _ATTRIBUTE_DEPTH, _SHORT = 8, 4, 64

# Every worker searches for generators when it starts, so the search passes over bulk data.
_LONGEST_SEARCHED, _MOST_SEARCHED = 1000, 100_000


def name_of(function: Any) -> str:
    """What messages and statistics call a user's function."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def generators_of(function: Any) -> list[Any]:
    """The random generators that a function holds, in the same order in every process.

    A generator's seed depends on its place in this list. Those that are held directly come first,
    nearest first, so that learning to look in a new place never changes their seeds.
    """
    direct = _generators(_levels(function, lambda thing: _parts(thing).direct, _DIRECT_DEPTH))

    def search(sort: bool) -> list[Any]:
        levels = _levels(function, partial(_searched, sort=sort), most=_MOST_SEARCHED)
        return _generators(levels, but=direct)

    others = search(sort=False)
    if len(others) > 1:  # Only now is it worth putting the items of sets in order.
        others = search(sort=True)
    return direct + others


def digest_of(value: Any, *, own_names: bool = True) -> str:
    """32 hex digits that change with the code and the values that `value` holds.

    They are the same in every process, which a pickle is not: it holds addresses and sets in the
    order of their hashes, and it names a module's function without its code. The state of a
    generator that wdsray seeds does not count, since it has no effect.

    Args:
        own_names: Whether the names of wdsray's own classes, functions and fields count. Without
            them the digest survives a renaming, but cannot tell `map(f)` from `filter(f)`.
            The modules that they are in never count.
    """
    names = {id(generator): "global" for generator in global_generators()}
    names |= {id(generator): str(n) for n, generator in enumerate(generators_of(value))}
    return _Digest(lambda generator: names.get(id(generator)), own_names).of(value).hex()


def values_in(value: Any) -> Iterator[Any]:
    """Everything that counts towards the digest of `value`."""
    seen, stack = {}, [value]
    while stack:
        if id(thing := stack.pop()) not in seen:
            seen[id(thing)] = thing
            yield thing
            if type(thing) not in _ATOMS and not _is_array(thing):
                stack += _state(thing)


def attributes_of(thing: Any) -> list[Any]:
    """An object, and then what is in its attributes and short lists, depth first.

    These are a sampler's inner samplers and generators. Closures, globals and classes are left
    out, since a copy of the sampler shares them with the original.
    """
    seen: dict[int, Any] = {}

    def visit(part: Any, depth: int) -> None:
        if id(part) not in seen and not isinstance(part, ModuleType | type):
            seen[id(part)] = part
            short = isinstance(part, list | tuple) and len(part) <= _SHORT
            for inner in (part if short else _vars(part).values()) if depth else ():
                visit(inner, depth - 1)

    visit(thing, _ATTRIBUTE_DEPTH)
    return list(seen.values())


# What one value holds


class _Parts(NamedTuple):
    """What a value holds.

    Attributes:
        held: All that may bear on a result, with the names under which it is held.
        direct: Where generators are looked for first. This order decides their seeds.
    """

    held: Iterable[Any] = ()
    direct: Iterable[Any] = ()


def _parts(thing: Any) -> _Parts:
    if isinstance(thing, _CONTAINERS):
        return _container_parts(thing)
    if isinstance(thing, FunctionType):
        return _function_parts(thing)
    if isinstance(thing, MethodType):
        return _Parts(both := [thing.__self__, thing.__func__], both)
    if isinstance(thing, staticmethod | classmethod):
        return _Parts([type(thing), thing.__func__])
    if inspect.isbuiltin(thing):
        return _Parts([thing.__module__, thing.__name__, thing.__self__], [thing.__self__])
    if isinstance(thing, type):
        return _class_parts(thing)
    if isinstance(thing, ModuleType):
        names = [] if _is_installed(thing.__name__) else sorted(vars(thing))
        return _Parts([thing.__name__, *_named(thing, [n for n in names if n[:2] != "__"])])
    if isinstance(thing, CodeType):
        arguments = (thing.co_argcount, thing.co_kwonlyargcount, thing.co_flags, thing.co_varnames)
        code = (thing.co_code, thing.co_exceptiontable, thing.co_consts, thing.co_names)
        return _Parts([*arguments, *code])
    if isinstance(thing, weakref.ref):
        return _Parts([thing()])
    if type(thing) is np.ndarray and thing.dtype == object:
        return _Parts([thing.shape, thing.tolist()] if thing.size <= _LONGEST_SEARCHED else [])
    attributes = _attributes(thing)
    held = [type(thing), *_flat(sorted((_members(thing) | attributes).items()))]
    if isinstance(thing, partial):
        return _Parts(held, [thing.func, *thing.args, *thing.keywords.values()])
    # A script's class reaches a worker without its slots, so there they are plain attributes.
    plain = type(thing).__module__ == "__main__"
    slots = () if plain else _slot_names(type(thing))  # type: ignore[arg-type]
    return _Parts(held, [*(v for name, v in attributes.items() if name not in slots), type(thing)])


def _container_parts(thing: Any) -> _Parts:
    def held() -> Iterator[Any]:
        yield from _flat(thing.items()) if isinstance(thing, dict | MappingProxyType) else thing
        if type(thing) not in _PLAIN:
            yield from (type(thing), *_flat((_members(thing) | _attributes(thing)).items()))

    if isinstance(thing, list | tuple | dict) and len(thing) <= _SHORT:
        return _Parts(held(), thing.values() if isinstance(thing, dict) else thing)
    return _Parts(held())


def _function_parts(function: FunctionType) -> _Parts:
    scope, code = function.__globals__, function.__code__
    defaults, closure = [function.__defaults__, function.__kwdefaults__], []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # An empty cell.
            closure.append(cell.cell_contents)
    direct = [*defaults, *closure]
    if not _is_installed(function.__module__, scope.get("__file__")):
        # A script's function, a lambda or a closure is pickled with only the globals that it loads.
        by_value = function.__module__ == "__main__" or "<" in function.__qualname__
        names, loaded = _names(code)
        direct += map(scope.get, loaded if by_value else names)
    if _is_ours(scope.get("__name__")):
        return _Parts([_OwnName(function.__name__), *closure, vars(function)], direct)

    # A decorator's wrapper takes the wrapped function's __module__, so go by its globals.
    if _is_installed(scope.get("__name__"), scope.get("__file__")):
        held = [scope.get("__name__"), *closure]
    else:
        names, loaded = _names(code)
        held = [_used(value, names) for value in (*closure, *map(scope.get, loaded))]
    return _Parts([function.__qualname__, code, *defaults, *held, vars(function)], direct)


def _class_parts(cls: type) -> _Parts:
    if _is_ours(cls.__module__):
        return _Parts([_OwnName(cls.__name__)])
    if cls.__flags__ & _IMMUTABLE:  # It is written in C.
        return _Parts([repr(cls)])
    installed = _is_installed(cls.__module__)
    if installed and _is_importable(cls):
        return _Parts([cls.__module__, cls.__qualname__])
    attributes = sorted(vars(cls).items())
    defined = [(name, value) for name, value in attributes if _is_defined(name, value)]
    choices: Iterable[enum.Enum] = cls if issubclass(cls, enum.Enum) else ()
    defined += [(choice.name, choice.value) for choice in choices]
    held = [cls.__name__, type(cls), cls.__bases__, *_flat(defined)]
    return _Parts(held, [] if installed else [value for _, value in attributes])


def _is_defined(name: str, value: Any) -> bool:
    """Whether a class's attribute is from its author, and not Python's own bookkeeping."""
    if name == "_abc_impl" or isinstance(value, MemberDescriptorType | GetSetDescriptorType):
        return False
    reserved = name.startswith("_") and name.endswith("_")
    return not reserved or callable(value) or hasattr(type(value), "__get__")


@lru_cache(1024)
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """The names in some code and its inner functions, and those that it loads as globals."""
    loads = {step.argval for step in dis.get_instructions(code) if step.opname in _GLOBAL_LOADS}
    names, loaded = list(code.co_names), [name for name in code.co_names if name in loads]
    for inner in (_names(c) for c in code.co_consts if isinstance(c, CodeType)):
        names, loaded = names + inner[0], loaded + inner[1]
    return names, loaded


def _used(value: Any, names: Sequence[str], outer: tuple[ModuleType, ...] = ()) -> Any:
    """The value; or for one of the user's modules, only the attributes that a function names."""
    if not isinstance(value, ModuleType) or _is_installed(value.__name__):
        return value
    inner = [] if value in outer else _named(value, names)
    return [_used(attribute, names, (*outer, value)) for attribute in inner]


def _named(module: ModuleType, names: Iterable[str]) -> list[Any]:
    return list(_flat((name, vars(module)[name]) for name in names if name in vars(module)))


def _attributes(thing: Any) -> dict[str, Any]:
    """An object's `__dict__`, then its slots. Unpickling can move values from slots to the dict."""
    slots = {}
    for name in _slot_names(type(thing)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            slots[name] = object.__getattribute__(thing, name)
    return {name: value for name, value in _vars(thing).items() if name not in slots} | slots


@lru_cache(1024)
def _slot_names(cls: type) -> list[str]:
    names = []
    for base in cls.__mro__:
        slots = vars(base).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            private = name.startswith("__") and not name.endswith("__")
            names.append(f"_{base.__name__.lstrip('_')}{name}" if private else name)
    return [name for name in names if name not in ("__dict__", "__weakref__")]


def _members(thing: Any) -> dict[str, Any]:
    """The fields of a type that is written in C, such as a partial's `func`."""
    members = {}
    for name, member in _member_descriptors(type(thing)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            members[name] = member.__get__(thing)
    return members


@lru_cache(1024)
def _member_descriptors(cls: type) -> list[tuple[str, MemberDescriptorType]]:
    attributes = (pair for base in cls.__mro__ for pair in vars(base).items())
    members = [(name, m) for name, m in attributes if isinstance(m, MemberDescriptorType)]
    return [(name, m) for name, m in members if not name.endswith("offset__")]


def _vars(thing: Any) -> dict[str, Any]:
    return getattr(thing, "__dict__", {})


def _flat(pairs: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
    return (item for pair in pairs for item in pair)


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "wdsray"


def _is_installed(module: object, path: str | None = None) -> bool:
    """Whether a module is a library's. `path` serves where this process has not imported it."""
    package = str(module).partition(".")[0]
    if package == "__main__":  # The user's script, even in a worker whose own main is Ray's.
        return False
    path = getattr(sys.modules.get(package), "__file__", path) or ""
    return package == "wdsray" or package in sys.stdlib_module_names or "-packages" in path


def _is_importable(cls: type) -> bool:
    """Whether its name says which class it is. One that a function has made may have twins."""
    path = cls.__qualname__.split(".")
    found = reduce(lambda at, name: _vars(at).get(name), path, sys.modules.get(cls.__module__))
    return found is cls or not any(map(inspect.isfunction, vars(cls).values()))


# Generators


def _levels(
    root: Any, parts: Callable[[Any], Iterable[Any]], depth: float = inf, most: float = inf
) -> Iterator[Any]:
    """Breadth first, for `depth` levels, or for as many as hold at most `most` values."""
    # The global generators can be reached too, as through `from random import choice`.
    seen = {id(generator): generator for generator in global_generators()}
    candidates: Iterable[Any] = [root]
    while depth > 0:
        level = []
        for thing in candidates:
            if type(thing) not in _ATOMS and id(thing) not in seen:
                level.append(seen.setdefault(id(thing), thing))
                if len(seen) > most:
                    return
        if not level:
            return
        yield from level
        candidates, depth = chain.from_iterable(map(parts, level)), depth - 1


def _searched(thing: Any, sort: bool) -> Iterable[Any]:
    if isinstance(thing, CodeType) or (
        isinstance(thing, _CONTAINERS) and len(thing) > _LONGEST_SEARCHED
    ):
        return ()
    if sort and isinstance(thing, set | frozenset):
        return sorted((item for item in _parts(thing).held if type(item) not in _ATOMS), key=_rank)
    return _parts(thing).held


def _rank(item: Any) -> tuple[bytes, bytes]:
    """Orders a set's items. Their generators' states may be random, so they only break ties."""
    return _Digest(lambda _: "any").of(item), _Digest(lambda _: None).of(item)


def _generators(things: Iterable[Any], but: Collection[Any] = ()) -> list[Any]:
    kinds, known = generator_types(), set(map(id, but))
    found = (thing for thing in things if isinstance(thing, kinds) and id(thing) not in known)
    return [thing for thing in found if not isinstance(thing, random.SystemRandom)]


# The digest


class _OwnName(str):
    """The name of one of wdsray's classes, functions or fields."""


class _Digest:
    """Digests values, each only once.

    Args:
        label: Gives what stands for a generator, or None if its state counts.
        own_names: As in `digest_of`.
    """

    def __init__(self, label: Callable[[Any], str | None], own_names: bool = True) -> None:
        self._label, self._own_names, self._generator_types = label, own_names, generator_types()
        self._done: dict[int, tuple[Any, bytes]] = {}  # Keeps each value, or its id could recur.
        self._open: dict[int, int] = {}  # The depth of each value that is being digested.
        self._cycles = 0

    def of(self, thing: Any) -> bytes:
        if type(thing) in _ATOMS or (
            type(thing) in (list, tuple) and _ATOMS.issuperset(map(type, thing))
        ):
            return xxh3_128_digest(marshal.dumps(thing, 2))  # Later versions record sharing.
        if type(thing) is _OwnName:
            return self.of(str(thing) if self._own_names else None)
        if id(thing) in self._open:
            self._cycles += 1
            return xxh3_128_digest(b"cycle %d" % (len(self._open) - self._open[id(thing)]))
        if id(thing) not in self._done:
            self._open[id(thing)] = len(self._open)
            self._done[id(thing)] = thing, xxh3_128_digest(b"".join(self._pieces(thing)))
            del self._open[id(thing)]
        return self._done[id(thing)][1]

    def _pieces(self, thing: Any) -> list[bytes]:
        if isinstance(thing, self._generator_types) and (label := self._label(thing)):
            algorithm = type(getattr(thing, "bit_generator", thing))
            return [b"generator", self.of(label), self.of(algorithm)]
        if isinstance(thing, bytearray | memoryview | pickle.PickleBuffer):
            return [b"buffer", self.of(bytes(thing))]
        if _is_array(thing):
            layout = self.of([type(thing), str(thing.dtype), *thing.shape])
            return [b"array", layout, xxh3_128_digest(_array_bytes(thing))]
        kind = type(thing).__name__.encode() if type(thing) in _PLAIN else b"object"
        if isinstance(thing, set | frozenset):
            return [kind, *sorted(map(self._of_item, _parts(thing).held))]
        return [kind, *map(self.of, _state(thing))]

    def _of_item(self, item: Any) -> bytes:
        """For a set, whose order must not count. Digests within a cycle depend on the way in."""
        done, cycles = len(self._done), self._cycles
        digest = self.of(item)
        while self._cycles > cycles and len(self._done) > done:
            self._done.popitem()
        return digest


def _state(thing: Any) -> Iterable[Any]:
    """What counts of a value. An object decides that itself, as it does for `pickle`."""
    cls = type(thing)
    if cls in _PLAIN or inspect.isbuiltin(thing) or isinstance(thing, (*_CODE, MappingView)):
        return _parts(thing).held
    if _is_ours(cls.__module__) and dataclasses.is_dataclass(thing):
        # Leaving out defaults lets a class gain a field.
        fields = ((f, getattr(thing, f.name, None)) for f in dataclasses.fields(thing))
        return [cls, *_flat((_OwnName(f.name), v) for f, v in fields if v is not f.default)]
    try:
        reducer = copyreg.dispatch_table.get(cls)
        reduced = reducer(thing) if reducer else thing.__reduce_ex__(4)
    except Exception:  # A lock, a connection, a TorchScript module or the like.
        scripted = cls.__module__.startswith("torch.jit") and hasattr(cls, "state_dict")
        if scripted:
            return [getattr(thing, "code", None), thing.state_dict(), list(thing.children())]
        return _parts(thing).held
    if isinstance(reduced, str):  # It is pickled by name, as a function under `lru_cache` is.
        return [reduced, *_parts(thing).held]
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    return [cls, make, arguments, *_saved(thing, state), list(items or ()), list(pairs or ())]


def _saved(thing: Any, state: Any) -> Iterable[Any]:
    """The state that an object gives to `pickle`, less what it has cached so far."""
    cls = type(thing)
    if cls.__getstate__ is object.__getstate__ and _slot_names(cls):  # type: ignore[arg-type]
        state = _attributes(thing) if type(state) in (tuple, dict) else state
    state = {} if state is None else state
    if type(state) is not dict or not all(isinstance(name, str) for name in state):
        return [state]
    cached = {"deprecation_warnings"}  # Hugging Face's tokenizers fill it as they go.
    if dataclasses.is_dataclass(thing):
        cached |= {name for name in state if isinstance(getattr(cls, name, None), cached_property)}
    label = _OwnName if _is_ours(cls.__module__) else str
    return _flat((label(name), value) for name, value in state.items() if name not in cached)


def _is_array(thing: Any) -> bool:
    if type(thing) in (np.ndarray, np.memmap):
        return not thing.dtype.hasobject
    return isinstance(thing, getattr(sys.modules.get("torch"), "Tensor", ()))


def _array_bytes(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    if array.is_meta:
        return b""
    dense = array.dequantize() if array.is_quantized else array.detach().to_dense()
    return dense.cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
