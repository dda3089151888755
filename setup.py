"""The optional C extensions. Everything else about the package is in pyproject.toml.

One that does not build, for want of a compiler or headers, is left out: crops are then slower.
"""

import sys

from setuptools import Extension, setup

window = Extension(
    "wdsray.codecs._jpeg_window",
    ["wdsray/codecs/_jpeg_window.c"],
    depends=["wdsray/codecs/_jpeg_huffman.h"],
    extra_compile_args=["-O3"],
    optional=True,
    py_limited_api=True,
)
resize = Extension(
    "wdsray.transforms._resize",
    ["wdsray/transforms/_resize.c"],
    extra_compile_args=["-O3", "-ffp-contract=off"],  # Fused multiplications would change weights.
    optional=True,
    py_limited_api=True,
)
setup(
    ext_modules=[window, resize] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
