"""`drmime config`."""

import click

from .options import set_option


@click.command("config")
@click.argument("preset", default="default")
@set_option
def print_config(preset: str, overrides: tuple[str, ...]) -> None:
    """Print the settings as commented YAML.

    PRESET is a preset's name or a settings file.

    \b
    Examples:
      drmime config > mine.yaml
      drmime register fixed.tif moving.tif -c mine.yaml
    """
    from drmime.config.loading import format_yaml, list_presets, load_settings

    text = format_yaml(load_settings(preset, overrides))
    click.echo(f"# Settings for `drmime register -c FILE`. Presets: {', '.join(list_presets())}.\n\n{text}", nl=False)
