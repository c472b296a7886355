"""Settings from a preset, a YAML file or a mapping, and back to commented YAML."""

import difflib
import json
import os
import reprlib
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import yaml

from drmime.config.settings import Settings
from drmime.errors import DrmimeError

Config = str | os.PathLike[str] | Mapping[str, Any] | Settings
"""A preset's name, a YAML file, a mapping of the settings that differ from the default, or finished settings."""

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_ALIASES = 8

_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below", "multiple_of": "a multiple of"}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def load_settings(config: Config = "default", overrides: Sequence[str] = ()) -> Settings:
    """Load and validate settings.

    Parameters
    ----------
    config : str, path-like, mapping or Settings
        A preset name, a YAML file, or a mapping of the values that differ from the defaults.
    overrides : sequence of str
        "KEY=VALUE" strings with dotted keys and YAML values, applied in order after `config`.

    Returns
    -------
    Settings
        Immutable, with every key set.

    Raises
    ------
    DrmimeError
        For an unreadable file, an unknown key or a value outside its range.

    Examples
    --------
    >>> load_settings("fast", ["search.mirror=false"]).search.mirror
    False
    """
    if isinstance(config, Settings):
        values = _validate_values(msgspec.to_builtins(config), "settings")
    elif isinstance(config, Mapping):
        values = _validate_values(config, "settings")
    else:
        values = _validate_values(_parse_yaml(_read_config(config), str(config)) or {}, str(config))
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise DrmimeError(f"`overrides=`: expected KEY=VALUE, got {reprlib.repr(override)}")
        values |= _validate_values({key.strip(): _parse_yaml(text, f"`overrides=` {key}")}, "`overrides=`")

    tree = msgspec.to_builtins(Settings())
    for key, value in values.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch[section]
        branch[name] = value
    try:
        return msgspec.convert(tree, Settings)
    except msgspec.ValidationError as error:
        raise DrmimeError(f"settings: {error}") from None


def list_presets() -> list[str]:
    """The names of the presets that ship with the package."""
    return sorted(file.stem for file in _find_preset_directory().glob("*.yaml"))


def format_yaml(settings: msgspec.Struct) -> str:
    """Every setting with its meaning and range, as text that `load_settings` reads back."""
    blocks = []
    for field in msgspec.structs.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, msgspec.Struct):
            section = textwrap.indent(format_yaml(value), "  ")
            blocks.append(f"\n{_format_comment(_get_description(field.type))}{field.name}:\n{section}")
        else:
            note = f"{_get_description(field.type)} ({_describe_type(field.type)})"
            blocks.append(f"{_format_comment(note)}{field.name}: {json.dumps(value)}\n")
    return "".join(blocks)


def _find_preset_directory() -> Path:
    """The directory is inside an installed package, and next to the package in a clone."""
    package = Path(__file__).parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def _read_config(config: str | os.PathLike[str]) -> bytes:
    if config in list_presets():
        return (_find_preset_directory() / f"{config}.yaml").read_bytes()
    try:
        with Path(config).open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise DrmimeError(f"{config}: no such settings file or preset (presets: {', '.join(list_presets())})") from None
    except OSError as error:
        raise DrmimeError(f"{config}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise DrmimeError(f"{config}: a settings file may hold at most {MAX_BYTES // 1024} KiB")
    return text


class _StrictLoader(yaml.SafeLoader):
    """Rejects input that needs unbounded time or memory, and duplicate keys."""

    depth = 0
    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > MAX_ALIASES:
            raise ValueError(f"more than {MAX_ALIASES} aliases")
        if self.depth == MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                raise ValueError(f"line {key.start_mark.line + 1}: {reprlib.repr(key.value)} is given twice")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise DrmimeError(f"{source}: not valid YAML: {line}{error.problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # PyYAML's converters raise these
        raise DrmimeError(f"{source}: not valid as settings: {str(error).splitlines()[0]}") from None


def _validate_values(tree: object, source: str, prefix: str = "") -> dict[str, Any]:
    """The values of `tree` by dotted key, each in its setting's type."""
    if not isinstance(tree, Mapping):
        context = f"{prefix[:-1]} is a section: " if prefix else ""
        raise DrmimeError(f"{source}: {context}expected `key: value` lines, got {reprlib.repr(tree)}")
    values: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if key not in _get_schema():
            raise DrmimeError(
                f"{source}: unknown setting {key[:80]!r}; the nearest is {_find_nearest_key(key, _get_schema())!r}"
            )
        annotation = _get_schema()[key]
        if _is_section(annotation):
            values |= _validate_values({} if value is None else value, source, f"{key}.")
            continue
        try:
            # Not strict, because YAML reads 1e-3 as text.
            values[key] = msgspec.convert(value, annotation, strict=False)
        except msgspec.ValidationError:
            raise DrmimeError(
                f"{source}: {key} cannot be {reprlib.repr(value)}; expected {_describe_type(annotation)}"
            ) from None
    return values


def _find_nearest_key(key: str, keys: Iterable[str]) -> str:
    def compute_similarity(candidate: str) -> float:
        forms = (candidate, candidate.rpartition(".")[2])  # Also match a key given without its section.
        return max(difflib.SequenceMatcher(None, key[:80].lower(), form).ratio() for form in forms)

    return max(keys, key=compute_similarity)


@cache
def _get_schema() -> dict[str, Any]:
    """The type of every section and setting, by dotted key."""

    def iterate_fields(section: type[msgspec.Struct], prefix: str) -> Iterator[tuple[str, Any]]:
        for field in msgspec.structs.fields(section):
            yield prefix + field.name, field.type
            if _is_section(field.type):
                yield from iterate_fields(_split_annotation(field.type)[0], f"{prefix}{field.name}.")

    return dict(iterate_fields(Settings, ""))


def _split_annotation(annotation: Any) -> tuple[Any, msgspec.Meta]:
    """A type, and its constraints and description."""
    return get_args(annotation)[:2] if get_origin(annotation) is Annotated else (annotation, msgspec.Meta())


def _is_section(annotation: Any) -> bool:
    base_type = _split_annotation(annotation)[0]
    return isinstance(base_type, type) and issubclass(base_type, msgspec.Struct)


def _get_description(annotation: Any) -> str:
    base_type, meta = _split_annotation(annotation)
    return meta.description or (_is_section(annotation) and base_type.__doc__) or ""


def _describe_type(annotation: Any) -> str:
    """Describe the values that `annotation` allows."""
    base_type, meta = _split_annotation(annotation)
    parts = [part for part in get_args(base_type) if part is not Ellipsis]
    if get_origin(base_type) is Literal:
        return "one of " + ", ".join(map(str, parts))
    if get_origin(base_type) in (tuple, list):
        count = len(parts) if len(parts) > 1 else "values"
        return f"a list of {count}, each {_describe_type(parts[0])}"
    if parts:
        return ", or ".join(map(_describe_type, parts))
    bounds = [f"{words} {getattr(meta, name)}" for name, words in _BOUNDS.items() if getattr(meta, name) is not None]
    return ", ".join([_TYPE_NAMES.get(base_type, "null"), *bounds])


def _format_comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, 100))
