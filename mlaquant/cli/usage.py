"""How commands present themselves: the layout of --help, and what they say of stray arguments."""

from collections.abc import Mapping
from typing import Any

import click


class Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of their use, as they were added."""
        return list(self.commands)


class Command(click.Command):
    """One with many flags. `sections` gives the title that each of some flags opens in --help."""

    allow_extra_args = True  # parse_args refuses them, with the way out

    def __init__(self, *arguments: Any, sections: Mapping[str, str], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.sections = sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        title, rows = "Options", dict[str, list[tuple[str, str]]]()
        for parameter in self.get_params(ctx):
            title = self.sections.get(parameter.opts[0], title)
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows.setdefault(title, []).append(row)
        for title, section in rows.items():
            with formatter.section(title):
                formatter.write_dl(section)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if (extra := super().parse_args(ctx, args)) and not ctx.resilient_parsing:
            lists = [x.opts[0] for x in self.params if x.multiple and x.name and ctx.params.get(x.name)]
            hint = f" Repeat {' or '.join(lists)} for each value, and put a glob in quotes." if lists else ""
            ctx.fail(f"Got more arguments than '{self.name}' takes: {' '.join(extra)}.{hint}")
        return extra


class Count(click.Option):
    """A whole number. Its lower bound is left to the error, to keep --help short."""

    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        return {"required": "required"} if self.required else {}
