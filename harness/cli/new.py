"""`new`: a task and a scenario file to start from."""

import shlex
from argparse import Namespace
from pathlib import Path

from jinja2 import Template

from ..core.errors import UsageError
from ..sweep.planning.catalog import Catalog

_TEMPLATES = Path(__file__).with_name("templates")


def run(options: Namespace) -> int:
    name, folder = options.name, options.config_dir or Path()
    if not (name.isidentifier() and name.isascii()):
        raise UsageError(f"{name!r} cannot name a Python module. Use letters, digits and '_'.")
    has_scenarios = (folder / "scenario").is_dir()
    taken = Catalog.discover(options.config_dir if has_scenarios else None).files.get(name, [])
    files = {
        folder / f"{name}_task.py": "task.py.jinja",
        folder / "scenario" / f"{name}.yaml": "scenario.yaml.jinja",
    }
    for file in [*taken, *files]:
        if file.exists():
            raise UsageError(f"{file} exists, and is left as it is. Choose another name.")

    (folder / "scenario").mkdir(parents=True, exist_ok=True)
    for file, source in files.items():
        template = Template((_TEMPLATES / source).read_text("utf-8"), keep_trailing_newline=True)
        file.write_text(template.render(name=name), encoding="utf-8")
        print(f"Wrote {file}")
    where = f"--config-dir {shlex.quote(str(folder))} " if options.config_dir else ""
    print(f"Run it with: python -m harness {where}scenario={name} seed=0..19")
    return 0
