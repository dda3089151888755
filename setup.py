"""The optional C extensions. Everything else about the package is in pyproject.toml.

One that does not build, for want of a compiler or headers, is left out: images are then slower.
"""

import sys

from setuptools import Extension, setup

SOURCES = "wdsray/media/csrc"


def optional(name: str, *flags: str, headers: tuple[str, ...] = ()) -> Extension:
    return Extension(
        f"wdsray.media.{name}",
        [f"{SOURCES}/{name}.c"],
        depends=[f"{SOURCES}/{header}" for header in headers],
        extra_compile_args=["-O3", *flags],
        optional=True,
        py_limited_api=True,
    )


extensions = [
    optional("_jpeg_window", headers=("_jpeg_huffman.h",)),
    optional("_png"),
    optional("_resize", "-ffp-contract=off"),  # Contraction changes weights.
]
setup(
    ext_modules=extensions if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
