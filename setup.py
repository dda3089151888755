"""The optional C extensions. Everything else about the package is in pyproject.toml.

One that does not build, for want of a compiler or headers, is left out: images are then slower.
"""

import sys

from setuptools import Extension, setup


def optional(name: str, *flags: str, headers: tuple[str, ...] = ()) -> Extension:
    return Extension(
        name,
        [name.replace(".", "/") + ".c"],
        depends=list(headers),
        extra_compile_args=["-O3", *flags],
        optional=True,
        py_limited_api=True,
    )


extensions = [
    optional("wdsray.media._jpeg_window", headers=("wdsray/media/_jpeg_huffman.h",)),
    optional("wdsray.media._png"),
    optional("wdsray.media._resize", "-ffp-contract=off"),  # Contraction changes weights.
]
setup(
    ext_modules=extensions if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
