"""The commands, as functions: `inspect`, `verify`, `index`, `pack`, `reshard` and `plan`.

Each is in the module of its name. The command line takes its options and their help from the
function's signature and docstring. So that `--help` is quick, these six modules import the rest of
the package only when the function is called.
"""
