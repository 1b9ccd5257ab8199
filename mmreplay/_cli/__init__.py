"""The `mmreplay` command."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

import mmreplay
from mmreplay._cli.copies import backup, repair, restore, snapshot
from mmreplay._cli.episodes import copy, discard, episodes, label
from mmreplay._cli.exchange import export, import_
from mmreplay._cli.info import info
from mmreplay._cli.output import printable
from mmreplay._cli.record import record
from mmreplay._cli.report import report
from mmreplay._cli.verify import verify
from mmreplay._util.urls import redact_message


@click.group(
    commands=[
        record,
        info,
        episodes,
        label,
        discard,
        copy,
        report,
        verify,
        snapshot,
        backup,
        restore,
        repair,
        import_,
        export,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(mmreplay.__version__, prog_name="mmreplay")
def command() -> None:
    """Record, inspect, copy and check replay buffers."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exit status: 0, 1 for a failure or damage, 2 for bad usage, 130 after Ctrl-C."""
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
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (mmreplay.Error, OSError, ImportError, MemoryError) as error:
        _say("error", getattr(error, "strerror", None) if isinstance(error, mmreplay.Error) else None, error)
        status = 1
    sys.exit(status or 0)


def _say(kind: str, *messages: object) -> None:
    """One line, from the first message that there is."""
    text = str(next(message for message in messages if message is not None))
    click.echo(f"mmreplay: {kind}: {printable(' '.join(click.unstyle(text).split()))}", err=True)
