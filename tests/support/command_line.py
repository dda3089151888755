"""Runs `wdsray` commands in this process."""

import json

from typer.testing import CliRunner

from wdsray.cli import app


def text(*arguments, code=0):
    """The result of a command that must end with this exit code."""
    result = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})
    assert result.exit_code == code, result.output
    assert "Traceback" not in result.output
    return result


def data(*arguments, code=0):
    """What it prints with --json."""
    return json.loads(text(*arguments, "--json", code=code).stdout)
