"""The optional C extension. Everything else about the package is in pyproject.toml."""

import sys

from setuptools import Extension, setup

window = Extension(
    "wdsray.codecs._jpeg_window",
    ["wdsray/codecs/_jpeg_window.c"],
    depends=["wdsray/codecs/_jpeg_huffman.h"],
    extra_compile_args=["-O3"],
    optional=True,  # Without a compiler or libjpeg-turbo's headers, JPEG crops are only slower.
    py_limited_api=True,
)
setup(
    ext_modules=[window] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
