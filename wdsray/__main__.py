"""`python -m wdsray` is the `wdsray` command."""

from wdsray.cli import main

main()
