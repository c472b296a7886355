"""Selection of the channels and the plane of an image to register."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from drmime.errors import DrmimeError
from drmime.io.image import Image

Channel = int | str
"""An index from 0, or a name in any letter case."""
Plane = int | str | Sequence[int] | Mapping[str, int]
"""An index from 0 for each stack axis: `3`, `"Z=3,T=0"`, `{"Z": 3, "T": 0}`, or in the file's order."""

_NUCLEAR = re.compile(r"dapi|hoechst|draq|syto|nucle|(?<![a-z])dna(?![a-z])")
_PLACEHOLDER = re.compile(r"(c|ch|chan|channel)?[\W\d_]*")
_UNNAMED_AXES = ("Q", "I")


def get_channel_names(image: Image) -> list[str]:
    """One for each channel, along axis C and then the samples; empty where it has none. A palette gives three."""
    if image.metadata.colour in ("rgb", "palette"):
        return (["red", "green", "blue"] + [""] * (image.sample_count - 3)) * image.get_axis_length("C")
    count = image.get_axis_length("C") * image.sample_count
    return list(image.metadata.channel_names) if len(image.metadata.channel_names) == count else [""] * count


def claim_unnamed_axis(image: Image, channel: Channel | None, plane: Plane | None) -> Image:
    """Treat the only axis of `image` as C if it is unnamed and `channel` is given without `plane`."""
    if channel is not None and plane is None and image.axes in _UNNAMED_AXES and image.sample_count == 1:
        return replace(image, axes="C")
    return image


def name_axes(image: Image, axes: str) -> Image:
    """Name a file's unnamed axes by `axes`, such as "ZYX". A file that already has all of `axes` is unchanged."""
    stored_axes = image.axes + "YX"
    if isinstance(axes, str) and set(axes) <= set(stored_axes):
        return image
    if not (
        isinstance(axes, str)
        and len(set(axes)) == len(axes) == len(stored_axes)
        and all(a == b or (a in "TZC" and b in _UNNAMED_AXES) for a, b in zip(axes, stored_axes, strict=True))
    ):
        raise DrmimeError(
            f"{image.label}: `axes={axes!r}` applies to arrays and to a file's unnamed axes (Q or I); "
            f"this file has its own axes, {stored_axes}"
        )
    return replace(image, axes=axes[:-2])


def selects_volume(image: Image, plane: Plane | None) -> bool:
    """Whether `image` has several slices along Z, and `plane` is None or names only other axes, as "T=3" does."""
    named_axes = (
        re.findall("[A-Za-z]", plane) if isinstance(plane, str) else plane if isinstance(plane, Mapping) else ()
    )
    is_z_free = plane is None or (bool(named_axes) and not {"Z", "z"}.intersection(named_axes))
    return is_z_free and image.get_axis_length("Z") > 1


def choose_channels(images: Sequence[Image], choices: Sequence[Channel | None]) -> list[list[int]]:
    """For each of two images: the requested channel; else a nuclear stain; else equal names; else all channels."""
    selections = [
        None if choice is None else [_find_channel(image, choice)]
        for image, choice in zip(images, choices, strict=True)
    ]
    keys = [_get_descriptive_names(image) for image in images]
    # A channel requested in one image is the only candidate in the other.
    fixed, moving = (
        {index: key for index, key in named.items() if selected is None or index in selected}
        for named, selected in zip(keys, selections, strict=True)
    )
    same_name_pairs = [(a, b) for a in fixed for b in moving if fixed[a] == moving[b]]
    nuclear_pairs = [(a, b) for a in fixed for b in moving if _NUCLEAR.search(fixed[a]) and _NUCLEAR.search(moving[b])]
    same_stain_pairs = [pair for pair in same_name_pairs if pair in nuclear_pairs]
    channel_pairs = (same_stain_pairs or nuclear_pairs)[:1] or same_name_pairs
    return [
        selected or list(dict.fromkeys(pair[side] for pair in channel_pairs)) or list_signal_channels(image)
        for side, (image, selected) in enumerate(zip(images, selections, strict=True))
    ]


def list_signal_channels(image: Image) -> list[int]:
    """List the channel indices without alpha; for a colour image, only red, green and blue."""
    names = get_channel_names(image)
    if image.metadata.colour in ("rgb", "palette"):
        return [index for index, name in enumerate(names) if name]
    return [index for index in range(len(names)) if index % image.sample_count != image.metadata.alpha]


def find_plane_pages(image: Image, plane: Plane | None, parameter_name: str) -> list[int]:
    """The page of each index along C in the chosen plane. `parameter_name` is the name that errors give to `plane`."""
    stack = _list_stack_axes(image)
    indices = _parse_plane(plane, [axis for axis, _ in stack])
    if not stack and (plane is None or (indices is not None and not any(indices))):
        indices = []
    elif not stack:
        raise DrmimeError(f"{image.label}: is not a stack, so it has no plane {plane!r}")
    elif indices is None or len(indices) != len(stack) or any(not 0 <= i < n for i, (_, n) in zip(indices, stack)):  # noqa: B905
        listing, example = describe_stack(image)
        problem = "is a stack" if plane is None else f"has no plane {plane!r}: it is a stack"
        advice = f'choose one, as in `{parameter_name}="{example}"`'
        if plane is None and parameter_name != "plane":  # A series command's own parameter is `plane`.
            stack_axes = [axis for axis, _ in stack]
            commands = (
                ["stabilize"] if "T" in stack_axes else ["stack"] if "Z" in stack_axes else ["stabilize", "stack"]
            )
            if len(stack) == 1 and stack_axes[0] in _UNNAMED_AXES:
                advice += f', or register it as a volume with `axes="{image.axes.replace(stack_axes[0], "Z")}YX"`'
            advice += f", or align its planes with {' or '.join(f'`drmime {command}`' for command in commands)}"
        raise DrmimeError(f"{image.label}: {problem} with the axes {listing}; {advice}")
    remaining = iter(indices)
    index = [
        slice(None) if axis == "C" else next(remaining) if count > 1 else 0
        for axis, count in zip(image.axes, image.counts, strict=True)
    ]
    return np.arange(image.page_count).reshape(image.counts)[tuple(index)].ravel().tolist()


def describe_stack(image: Image) -> tuple[str, str]:
    """For a message: the stack axes with their ranges, and the central plane as an example."""
    stack = _list_stack_axes(image)
    listing = ", ".join(f"{axis} (0 to {count - 1})" for axis, count in stack)
    return listing, ",".join(f"{axis}={count // 2}" for axis, count in stack)


def _list_stack_axes(image: Image) -> list[tuple[str, int]]:
    return [(axis, count) for axis, count in zip(image.axes, image.counts, strict=True) if axis != "C" and count > 1]


def _parse_plane(plane: Plane | None, axes: list[str]) -> list[int] | None:
    """Indices in the order of `axes`, or None if `plane` cannot be parsed."""
    try:
        if isinstance(plane, str) and re.search("[A-Za-z]", plane):
            parts = (re.fullmatch(r"\s*([A-Za-z])\s*=?\s*(\d+)\s*", part) for part in plane.split(","))
            named = [(part[1].upper(), int(part[2])) if part else ("", 0) for part in parts]
        elif isinstance(plane, Mapping):
            named = [(axis.upper(), int(index)) for axis, index in plane.items()]
        else:
            return [int(index) for index in (plane.split(",") if isinstance(plane, str) else np.array(plane).ravel())]
    except (TypeError, ValueError):
        return None
    if sorted(axis for axis, _ in named) != sorted(axes):
        return None
    return [named.pop([name for name, _ in named].index(axis))[1] for axis in axes]


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().split())


def _get_descriptive_names(image: Image) -> dict[int, str]:
    """Return normalized names by channel index, without colours (`red`) and placeholders (`Channel 1`)."""
    if image.metadata.colour in ("rgb", "palette"):
        return {}
    keys = map(_normalize_name, get_channel_names(image))
    return {index: key for index, key in enumerate(keys) if not _PLACEHOLDER.fullmatch(key)}


def _find_channel(image: Image, choice: Channel) -> int:
    names = get_channel_names(image)
    named = [
        index
        for index, name in enumerate(names)
        if isinstance(choice, str) and _normalize_name(name) == _normalize_name(choice) != ""
    ]
    if len(named) == 1:
        return named[0]
    if not named and str(choice).strip() in map(str, range(len(names))):
        return int(choice)
    listing = ", ".join(f"{index} {name!r}" if name else str(index) for index, name in enumerate(names))
    problem = "several channels" if named else "no channel"
    raise DrmimeError(f"{image.label}: has {problem} {choice!r}; its channels are {listing}")
