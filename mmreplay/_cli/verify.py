"""`mmreplay verify`."""

import click

import mmreplay
from mmreplay._cli.output import progress_bar, say, steps_in_tasks
from mmreplay._util.urls import redact_url


@click.command()
@click.argument("path")
def verify(path: str) -> None:
    """Check every file and step, and name the damaged ones.

    It writes nothing, and runs beside writers. The exit status is 1 if there is damage.
    """
    with mmreplay.open(path, "r") as buffer:
        with progress_bar("checking steps") as show:
            findings = buffer.verify(progress=show)
        for damage in findings:
            say(str(damage))
        if findings:
            raise click.ClickException(
                f"{redact_url(path)} is damaged in {len(findings)} place{'s' * (len(findings) > 1)}"
            )
        say(f"{redact_url(path)} is intact: {steps_in_tasks(buffer)}")
