"""Generates scripts that build a value out of functions, objects and containers.

As a command, this runs the pickled cases on standard input and prints what is found in each.
"""

import pickle
import random
import sys
from pathlib import Path
from string import Template

import numpy as np
from hypothesis import strategies as st

sys.path.append(str(Path(__file__).parent / "site-packages"))

HEADER = """
import abc, collections, dataclasses, enum, functools, random, re, types
import numpy as np, torch
import library

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper
"""

# Each defines v$N. $C is a constant, 0 unless it is edited. $A and $B are earlier values.
GENERATORS = {
    "python": "v$N = random.Random($N)",
    "numpy": "v$N = np.random.default_rng($N)",
    "legacy numpy": "v$N = np.random.RandomState($N)",
    "torch": "v$N = torch.Generator().manual_seed($N)",
}
DATA = {
    "text": "v$N = {'a', 'b', 'c$C'}",
    "array": "v$N = np.arange(2000) == 1000 + $C",
    "masked array": "v$N = np.ma.masked_equal([0, 1], $C)",
    "tensor": "v$N = torch.full((2,), $C, dtype=torch.bfloat16)",
    "expression": "v$N = re.compile('a$C')",
    "builtin": "v$N = [torch.sin, np.sin][$C]",
    "enum": "class E$N(enum.Enum):\n  X = $C\nv$N = E$N.X",
}
_INIT = "  def __init__(self, a, b):\n    self.a, self.b = a, b\n"
_NEW = "\nv$N = C$N($A, $B)"
HOLDERS = {
    "list": "v$N = [$A, $B, $C]",
    "long list": "v$N = [$C] * 100 + [$A, $B]",
    "dict": "v$N = {$C: $A, 'b': ($B,)}",
    "deque": "v$N = collections.deque([$A, $B], 2 + $C)",
    "defaultdict": "v$N = collections.defaultdict(lambda: ($A, $C), b=$B)",
    "read-only dict": "v$N = types.MappingProxyType({$C: $A, 'b': $B})",
    "named tuple": "v$N = collections.namedtuple('T$N', 'a b$C')($A, $B)",
    "set": f"class C$N:\n{_INIT}v$N = {{C$N($A, $C), C$N($B, 2)}}",
    "namespace": "v$N = types.SimpleNamespace(a$C=$A, b=$B)",
    "globals": "def v$N():\n  return [($A, $B, $C) for _ in 'a']",
    "defaults": "def v$N(a=$A, *, b=$B, c=$C): pass",
    "closure": "v$N = (lambda a, b: lambda: (a, b, $C))($A, $B)",
    "recursion": "def v$N():\n  return v$N, $A, $B, $C",
    "function attribute": "def v$N(): pass\nv$N.held = $A, $B, $C",
    "partial": "v$N = functools.partial(print, $A, $C, end=$B)",
    "decorated function": "@logged\ndef v$N():\n  return $A, $B, $C",
    "wrapper object": f"class C$N:\n{_INIT}v$N = C$N(($A, $C), $B)\nv$N.__wrapped__ = print",
    "installed lambda": "v$N = library.lambdas($A, $B)[$C]",
    "installed class": "v$N = library.instances($A, $B)[$C]",
    "object": f"class C$N(abc.ABC):\n{_INIT}  def __call__(self): return $C{_NEW}",
    "cycle": f"class C$N:\n{_INIT}{_NEW}\nv$N.me = v$N, $C",
    "slots": f"class C$N:\n  __slots__ = 'b', 'a'\n{_INIT}  c = $C{_NEW}",
    "dataclass": (
        "@dataclasses.dataclass\nclass C$N:\n  a: object\n"
        "  def __post_init__(self): self.b = None\nv$N = C$N($A)\nv$N.b = $B, $C"
    ),
    "frozen dataclass": (
        "@dataclasses.dataclass(frozen=True, slots=True)\n"
        f"class C$N:\n  a: object\n  b: object\n  c: int = $C{_NEW}"
    ),
    "method": f"class C$N:\n{_INIT}  def f(self): return $C{_NEW}.f",
    "decorated method": (
        f"class C$N:\n{_INIT}  @torch.no_grad()\n  def f(self): pass\nv$N = C$N($A, ($B, $C)).f"
    ),
    "class": "class v$N:\n  a = $A\n  def f(self): return $B, $C",
    "base class": "class B$N:\n  a = $A, $B, $C\nclass C$N(B$N): pass\nv$N = C$N()",
    "descriptors": (
        "class v$N:\n  a = staticmethod(lambda: $A)\n  b = property(lambda self: $B)\n"
        "  __call__ = classmethod(lambda cls: $C)"
    ),
    "torch module": "v$N = torch.nn.Identity()\nv$N.held = $A, $B, $C",
}
KINDS = GENERATORS | DATA | HOLDERS


@st.composite
def graphs(draw, holders=tuple(HOLDERS)):
    """Each value's kind and its two parts, by number. The last holds all others, some twice."""
    leaves = draw(
        st.lists(st.sampled_from([*GENERATORS, *GENERATORS, *DATA]), min_size=2, max_size=4)
    )
    nodes = [(kind, 0, 0) for kind in leaves]
    for kind in draw(st.lists(st.sampled_from(holders), min_size=len(leaves), max_size=6)):
        held = {part for _, *parts in nodes[len(leaves) :] for part in parts}
        free = [number for number in range(len(nodes)) if number not in held]
        other = free[1] if free[1:] else draw(st.integers(0, len(nodes) - 1))
        nodes.append((kind, *draw(st.permutations([free[0], other]))))
    return nodes


def script(nodes, edited=None):
    lines = (
        Template(KINDS[kind]).substitute(N=n, A=f"v{a}", B=f"v{b}", C=int(n == edited))
        for n, (kind, a, b) in enumerate(nodes)
    )
    return "\n".join([HEADER, *lines, f"value = v{len(nodes) - 1}"])


def run(text):
    """The script's variables."""
    exec(compile(text, "script", "exec", dont_inherit=True), scope := {"__name__": "__main__"})
    return scope


def seed_of(generator):
    """Tells which of a script's generators this is, or is a copy of."""
    if isinstance(generator, random.Random):
        return generator.getstate()[1][1]
    if isinstance(generator, np.random.RandomState):
        return generator.get_state()[1][0]
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state["state"]["state"]
    return generator.initial_seed()


def found_in(value):
    from wdsray.common.walk import digest_of, generators_of

    return digest_of(value), [seed_of(generator) for generator in generators_of(value)]


if __name__ == "__main__":
    while True:
        try:
            text, pickled = pickle.load(sys.stdin.buffer)
        except EOFError:
            break
        values = [run(text)["value"], pickle.loads(pickled)]
        pickle.dump([found_in(value) for value in values], sys.stdout.buffer)
        sys.stdout.flush()
