"""The `mmreplay` command. Its subcommands parse their arguments, call the library and print the result."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

import mmreplay
from mmreplay._cli.checkpoints import checkpoints, rewind
from mmreplay._cli.episodes import copy, discard, episodes, label
from mmreplay._cli.exchange import export, record, report
from mmreplay._cli.importing import import_, inspect
from mmreplay._cli.info import info
from mmreplay._cli.maintenance import backup, publish, repair, restore, snapshot, verify
from mmreplay._cli.purging import purge
from mmreplay._util.text import printable
from mmreplay._util.urls import redact_message
from mmreplay.formats._refusals import RefusalError

_FOR_STEPS = [record, info, episodes, label, discard, purge, copy, inspect, import_, export, report]
_FOR_MAINTENANCE = [verify, checkpoints, rewind, snapshot, backup, publish, restore, repair]


@click.group(commands=_FOR_STEPS + _FOR_MAINTENANCE, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(mmreplay.__version__, prog_name="mmreplay")
def command() -> None:
    """Record, inspect, copy and check replay buffers."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command, and exit.

    The exit status is 0 for success, 1 for a failure or damage, 2 for bad usage, and 130 after Ctrl-C.
    """
    warnings.showwarning = lambda message, *_, **__: _say("warning", message)
    try:
        status = command.main(arguments, prog_name="mmreplay", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.ClickException as error:
        _say("error", redact_message(error.format_message()))
        status = error.exit_code
    except (click.Abort, KeyboardInterrupt):
        click.echo("mmreplay: interrupted", err=True)
        status = 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain when it flushes the output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except RefusalError as error:
        _say("error", error.cause)
        for line in error.advice:
            click.echo(line, err=True)
        status = 1
    except (mmreplay.Error, OSError, ImportError, MemoryError) as error:
        # A `StorageError` has its whole message in `strerror`, without the "[Errno 2]" in front.
        message = getattr(error, "strerror", None) if isinstance(error, mmreplay.Error) else None
        _say("error", error if message is None else message)
        status = 1
    sys.exit(status or 0)


def _say(kind: str, message: object) -> None:
    """Print an error or a warning as one line on stderr."""
    line = " ".join(click.unstyle(str(message)).split())
    click.echo(f"mmreplay: {kind}: {printable(line)}", err=True)
