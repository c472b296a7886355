"""The `drmime register` command that repeats a registration, for the report's point editor."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import msgspec

from drmime.config.settings import Settings
from drmime.io.atomic import write_text
from drmime.io.batch_results import MANIFEST
from drmime.transforms.transform import Transform


@dataclass(frozen=True)
class RegisterCommand:
    """It lacks `--start-points` and `-o`, which the page adds."""

    arguments: list[str | int]
    """An integer is an index into `paths`."""
    paths: list[Path]
    """Relative to the output directory, unless they are on another drive."""
    is_in_batch: bool

    @classmethod
    def create(
        cls, images: tuple[Path, Path], options: Mapping[str, Any], transform: Transform, output_directory: Path
    ) -> Self:
        """`options` has the fields of `Selection` and `Outputs`. The settings and seed are those of `transform`."""
        arguments: list[str | int] = []
        paths: list[Path] = []
        for argument in (*images, *_iterate_option_arguments(options), *_iterate_method_arguments(transform)):
            if isinstance(argument, Path):
                arguments.append(len(paths))
                paths.append(_make_relative(argument, output_directory))
            else:
                arguments.append(argument)
        return cls(arguments, paths, (Path(os.path.abspath(output_directory)).parent / MANIFEST).is_file())

    @property
    def has_directory_names(self) -> bool:
        """A directory name may identify a patient, so such paths go to `write_paths` instead of the report."""
        return any(part != os.pardir for path in self.paths for part in path.parent.parts)

    def get_page_data(self) -> dict[str, Any]:
        paths = None if self.has_directory_names else [path.as_posix() for path in self.paths]
        return {"arguments": self.arguments, "names": [path.name for path in self.paths], "paths": paths}

    def write_paths(self, path: Path) -> None:
        """Write a style sheet: the only text that a page opened from disk can load without executing it."""
        value = quote(json.dumps([each.as_posix() for each in self.paths]), safe="/")
        comment = "Input paths for the correction command in report.html. Omit this file when sharing the results."
        write_text(path, f'/* {comment} */\n:root {{ --input-paths: "{value}" }}\n')


def _make_relative(path: Path, directory: Path) -> Path:
    """The operating system resolves `..` after symbolic links, so both directories are resolved first."""
    path = path.absolute().parent.resolve() / path.name
    try:
        return path.relative_to(directory.resolve(), walk_up=True)
    except ValueError:
        return path


def _iterate_option_arguments(options: Mapping[str, Any]) -> Iterator[str | Path]:
    for name, value in options.items():
        if value is None or value is False or name in ("images", "report"):  # A report exists, so both are defaults.
            continue
        yield f"--{name.replace('_', '-')}"
        if isinstance(value, Path):
            yield value
        elif isinstance(value, Mapping):
            yield ",".join(f"{axis}={index}" for axis, index in value.items())
        elif isinstance(value, tuple | list):
            yield ",".join(map(str, value))
        elif value is not True:
            yield str(value)


def _iterate_method_arguments(transform: Transform) -> Iterator[str]:
    defaults = dict(_flatten_settings(json.loads(msgspec.json.encode(Settings()))))
    for key, value in _flatten_settings(transform.settings):
        if value == defaults.get(key):
            continue
        if key == "model":
            # Start points need a linear part.
            yield from ("--model", "translation+cpab" if value == "cpab" else value)
        else:
            yield from ("--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}")
    if transform.seed:
        yield from ("--seed", str(transform.seed))


def _flatten_settings(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
