"""click's flags, made from the declarations in `config`, and the layout of --help."""

from collections.abc import Collection, Iterator
from dataclasses import MISSING
from typing import Any

import click

from mlaquant.config.data import Data, Name
from mlaquant.config.options import Config, Declaration, Section, flag_of
from mlaquant.config.recipe import Recipe


class Flag(click.Option):
    """An option with its section of --help."""

    def __init__(self, *names: str, section: Section = Section.GENERAL, **settings: Any) -> None:
        super().__init__(names, **settings)
        self.section = section

    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        """A number's bounds are left to the error, to keep --help short."""
        return {"required": "required"} if self.required else {}


JSON_FLAG = Flag("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")


def flags(*configs: type[Config], without: Collection[str] = ()) -> Iterator[Flag]:
    """A flag for each option. One that is left out gives None, and so keeps the recipe's or the config's value."""
    for config in configs:
        for name, declared in config.options().items():
            if declared.option.section and name not in without:
                negatable = declared.option.negatable and config is Recipe
                spelling = f"{flag_of(name)}/{flag_of('no_' + name)}" if negatable else flag_of(name)
                yield Flag(spelling, section=declared.option.section, **_settings(declared))


def _settings(declared: Declaration) -> dict[str, Any]:
    option = declared.option
    settings: dict[str, Any] = {"help": declared.help, "metavar": option.metavar}
    if declared.default is MISSING:
        settings["required"] = True
    if declared.is_list:
        text, bracket, default = declared.help.partition(" [default")
        settings |= {"multiple": True, "help": f"{text} Repeatable.{bracket}{default}"}
    if option.bare:
        settings |= {"is_flag": False, "flag_value": option.bare}
    if option.choices:
        settings["type"] = click.Choice(option.choices, case_sensitive=False)
    elif declared.item_type == Data:
        settings["type"] = Name
    elif option.parse:  # it takes the text as it was typed
        pass
    elif declared.item_type is bool:
        settings |= {"is_flag": True, "default": None}
    elif declared.item_type is int:
        settings |= {"type": click.IntRange(int(option.limits["ge"])), "metavar": "N"}
    elif declared.item_type is float:
        settings |= {"type": float, "metavar": "X"}
    return settings


class Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """In the order of their use, as they were added."""
        return list(self.commands)


class Command(click.Command):
    """One whose --help has sections. It leads with the flags named in `most_used`."""

    allow_extra_args = True  # parse_args refuses them, with the way out

    def __init__(self, *arguments: Any, most_used: tuple[str, ...] = (), **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.most_used = most_used

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {x.name: x for x in self.get_params(ctx) if isinstance(x, click.Option)}
        sections: dict[Section, list[click.Option]] = {section: [] for section in Section}
        sections[Section.MOST_USED] = [options.pop(name) for name in self.most_used]
        for option in options.values():
            sections[option.section if isinstance(option, Flag) else Section.GENERAL].append(option)
        for title, members in sections.items():
            if members:
                with formatter.section(title):
                    formatter.write_dl([row for x in members if (row := x.get_help_record(ctx))])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if (extra := super().parse_args(ctx, args)) and not ctx.resilient_parsing:
            lists = [x.opts[0] for x in self.params if x.multiple and x.name and ctx.params.get(x.name)]
            hint = f" Repeat {' or '.join(lists)} for each value, and put a glob in quotes." if lists else ""
            ctx.fail(f"Got more arguments than '{self.name}' takes: {' '.join(extra)}.{hint}")
        return extra
