"""Rewrites the Python parameters in the library's messages as command-line options.

The library writes a parameter as `name=` or `name=value` in backticks, with the value as a Python literal.
"""

import ast
import os
import re
import shlex
from collections.abc import Iterable, Iterator

import click

_PARAMETER = r"(?<![^\s(])`(?P<name>[a-z_]+)=(?P<value>[^`]*)`(?![^\s.,;:)])(?!\.\w)"
_LEADING_FILE_NAME = r"\A(?:(?!: ).)*\.\w+: "


def translate_message(context: click.Context, message: str) -> str:
    """Return `message` with each parameter replaced by the option of the running command that sets it.

    An option that only another command has is prefixed with that command. A parameter without an option, the file
    name that starts a message, and the text of the command's arguments are unchanged.
    """
    if "=" not in message:
        return message

    def replace_match(match: re.Match[str]) -> str:
        return (match["name"] and _format_parameter(context, match["name"], match["value"])) or match[0]

    user_texts = sorted(set(_iterate_user_texts(context.params.values())), key=len, reverse=True)
    return re.sub("|".join([_LEADING_FILE_NAME, *map(re.escape, user_texts), _PARAMETER]), replace_match, message)


def _iterate_user_texts(values: Iterable[object]) -> Iterator[str]:
    """Yield the arguments and their path components that could be mistaken for a parameter."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from _iterate_user_texts(value)
        elif isinstance(value, str | os.PathLike):
            text = os.fspath(value)
            yield from (part for part in (text, *text.split(os.sep)) if "`" in part and "=" in part)


def _format_parameter(context: click.Context, name: str, value: str) -> str | None:
    if name == "start" and not value and context.params.get("start_points"):  # Two options set this parameter.
        name = "start_points"
    if option := _format_option(context.command, name, value):
        return option
    root = context.find_root().command
    for command_name, command in root.commands.items() if isinstance(root, click.Group) else ():
        if option := _format_option(command, name, value):
            return f"`drmime {command_name} {option}`"
    return None


def _format_option(command: click.Command, name: str, value: str) -> str | None:
    """Find the option by its Python name or by its flag. `name=False` corresponds to the flag --no-name."""
    flag = ("--no-" if value == "False" else "--") + name.replace("_", "-")
    for option in command.params:
        if isinstance(option, click.Option) and (flag in option.opts or (option.name == name and value != "False")):
            flag = max(option.opts, key=len)
            return flag if option.is_flag or not value else f"{flag} {_format_value(value)}"
    return None


def _format_value(source: str) -> str:
    try:
        value = ast.literal_eval(source)
    except (ValueError, SyntaxError):  # A placeholder, such as FILE.
        return source
    return shlex.quote(_join_items(value))


def _join_items(value: object) -> str:
    return ",".join(map(_join_items, value)) if isinstance(value, tuple | list) else str(value)
