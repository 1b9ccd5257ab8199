"""Running an import as a user would, and reading the commands that a refusal prints."""

import shlex

import pytest
from click.testing import CliRunner

import mmreplay as mr
from mmreplay._cli import command
from mmreplay.errors import FormatError
from mmreplay.formats import import_data
from tests.formats.data import without


def run_line(line):
    """Run a printed command in this process, and return its output."""
    result = CliRunner().invoke(command, shlex.split(line)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def commands_in(error):
    return [line for line in str(error).splitlines() if line.startswith("mmreplay import ")]


def advice(source, path, cause="", **options):
    """The commands that the refusal of an import prints. Nothing may have been written."""
    with pytest.raises(FormatError) as refusal:
        import_data(source, path, **options)
    assert cause in str(refusal.value).splitlines()[0] and not path.exists()
    return commands_in(refusal.value)


def stored(path):
    """The steps of a buffer's only task, and the lengths of its episodes."""
    with mr.open(path, "r") as buffer:
        (name,) = buffer.tasks
        return without(buffer[name].read(), "ids"), buffer[name].episodes()["lengths"].tolist()
