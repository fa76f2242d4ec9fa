"""The main job: a sweep, and its report."""

import sys
from argparse import Namespace
from contextlib import closing
from typing import TYPE_CHECKING

from ..core.runs import RunSpec
from ..store.location import Location
from ..sweep.planning.catalog import Catalog

if TYPE_CHECKING:
    from ..sweep.planning.plan import Plan


def run(options: Namespace) -> int:
    catalog = Catalog.discover(options.config_dir)
    for word in options.overrides:  # the commonest slip, caught before anything slow is imported
        key, _, name = word.partition("=")
        if key == "scenario" and name.isidentifier():
            catalog.file_of(name)
    location = Location.current()

    from ..sweep.launching.placement import device_for
    from ..sweep.launching.workers import warm_up
    from ..sweep.planning.composing import hydra_session
    from ..sweep.planning.plan import plan

    with hydra_session(catalog):
        planned = plan(options.overrides, catalog, device_for)
        if options.cfg:
            return _print_config(planned.specs[0])
        warm_up()
        return _sweep(planned, location)


def _sweep(plan: "Plan", location: Location) -> int:
    from ..sweep.execution import sweep
    from .progress import Display

    with closing(Display()) as display:
        result = sweep(plan.specs, plan.options, location, display)

    from ..reports.console import print_report

    print_report(result.runs)
    return int(any(made.outcome == "error" for made in result.made))


def _print_config(spec: RunSpec) -> int:
    import yaml

    # YAML is Unicode, so in any other locale only its own escapes read back right.
    unicode = sys.stdout.encoding.lower().startswith("utf")
    print(yaml.safe_dump({"scenario": spec.config}, sort_keys=False, allow_unicode=unicode), end="")
    return 0
