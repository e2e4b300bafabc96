"""Writes the command reference from the commands' help: `python -m scripts.command_reference`."""

from collections.abc import Iterator
from pathlib import Path

import click

from twopool.cli.main import main

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "commands.md"
HEAD = """\
# Commands

<!-- Written by `python -m scripts.command_reference`. Change the commands' help, not this page. -->

This is what each command prints for `--help`. For shell completion, see
[configuration](configuration.md#editors-and-shells).
"""


def sections(command: click.Command, name: str, parent: click.Context | None) -> Iterator[str]:
    settings = command.context_settings | {"terminal_width": 100}
    context = click.Context(command, parent, name, **settings)
    yield f"\n## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    if isinstance(command, click.Group):
        for child_name in command.list_commands(context):
            _, child, _ = command.resolve_command(context, [child_name])
            assert child is not None
            yield from sections(child, child_name, context)


def reference() -> str:
    return HEAD + "".join(sections(main, "twopool", None))


if __name__ == "__main__":
    PAGE.write_text(reference())
