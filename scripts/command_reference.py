"""Writes the command reference from the commands' help: `python -m scripts.command_reference`."""

from collections.abc import Iterator
from pathlib import Path

import click

from twopool.cli.main import main

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
MESSAGE_COMMANDS = ("publish", "parked", "waiting")
HEAD = """\
# {title}

<!-- Written by `python -m scripts.command_reference`. Change the commands' help, not this page. -->

This is what each command prints for `--help`. For shell completion, see
[configuration](configuration.md#editors-and-shells).
{rest}
"""


def sections(
    command: click.Command, name: str, parent: click.Context | None
) -> Iterator[tuple[str, str]]:
    """The command and each below it: its whole name, and its section of a page."""
    settings = command.context_settings | {"terminal_width": 100}
    context = click.Context(command, parent, name, **settings)
    path = context.command_path
    yield path, f"\n## {path}\n\n```text\n{command.get_help(context)}\n```\n"
    if isinstance(command, click.Group):
        for child_name in command.list_commands(context):
            _, child, _ = command.resolve_command(context, [child_name])
            assert child is not None
            yield from sections(child, child_name, context)


def pages() -> dict[Path, str]:
    general = HEAD.format(
        title="Commands",
        rest="`publish`, `parked` and `waiting` have [a page of their own](message-commands.md).",
    )
    for_messages = HEAD.format(
        title="Commands for messages", rest="The other commands are [here](commands.md)."
    )
    for path, section in sections(main, "twopool", None):
        if path.removeprefix("twopool ").startswith(MESSAGE_COMMANDS):
            for_messages += section
        else:
            general += section
    return {FOLDER / "commands.md": general, FOLDER / "message-commands.md": for_messages}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
