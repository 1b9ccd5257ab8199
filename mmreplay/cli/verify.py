"""`mmreplay verify`."""

import click

import mmreplay
from mmreplay.cli.output import printable, progress_bar


@click.command()
@click.argument("path")
def verify(path: str) -> None:
    """Check every file and step, and name the damaged ones.

    It writes nothing, and runs beside writers. The exit status is 1 if there is damage.
    """
    with mmreplay.open(path, "r") as buffer:
        with progress_bar("checking steps") as show:
            findings = buffer.verify(show)
        for damage in findings:
            click.echo(printable(str(damage)))
        if findings:
            raise click.ClickException(
                f"{path} is damaged in {len(findings)} place{'s' * (len(findings) > 1)}"
            )
        sizes = [len(buffer[name]) for name in buffer.tasks]
    click.echo(
        printable(f"{path} is intact: {sum(sizes)} steps in {len(sizes)} task{'s' * (len(sizes) != 1)}")
    )
