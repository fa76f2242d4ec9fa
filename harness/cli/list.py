"""`list`: the scenarios."""

from argparse import Namespace

from ..core.errors import UsageError
from ..core.scenario import Config
from ..sweep.planning.catalog import Catalog
from ..sweep.planning.yaml_files import read_scenario


def run(options: Namespace) -> int:
    catalog = Catalog.discover(options.config_dir)
    width = max(map(len, catalog.files)) + 2
    for name in catalog.files:
        try:
            lines = _describe(read_scenario(catalog.file_of(name)))
        except UsageError as error:
            lines = [f"cannot be used: {error}"]
        print(name.ljust(width) + f"\n{' ' * width}".join(lines))
    return 0


def _describe(config: Config) -> list[str]:
    lines = [" ".join(str(config["description"]).split())] if config.get("description") else []
    if variants := config.get("variants"):
        lines.append(f"variants: {', '.join(variants)}")
    return lines
