"""Runs `wdsray` commands in this process."""

import json
from unittest import mock

from typer.testing import CliRunner

from wdsray import loopback
from wdsray.cli import app


def text(*arguments, code=0):
    """The result of a command that must end with this exit code."""
    with mock.patch.object(loopback, "_confined", False):  # A command sets it for its process.
        result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})
    assert result.exit_code == code, result.output
    assert "Traceback" not in result.output
    return result


def data(*arguments, code=0):
    """What it prints with --json."""
    return json.loads(text(*arguments, "--json", code=code).stdout)
