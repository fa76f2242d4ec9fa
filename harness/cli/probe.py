"""`probe`: the inputs at which a scenario's op breaks."""

import json
from argparse import Namespace
from dataclasses import asdict

from ..core.files import make_importable
from ..probing.model import Probe
from ..sweep.planning.catalog import Catalog


def run(options: Namespace) -> int:
    catalog = Catalog.discover(options.config_dir)
    catalog.file_of(options.name)

    from ..probing.probe import run_probe
    from ..sweep.planning.composing import hydra_session
    from ..sweep.planning.plan import load_scenario

    with hydra_session(catalog):
        config = load_scenario(options.name, options.overrides, catalog)
    make_importable(catalog.import_roots)
    probe = run_probe(options.name, config, catalog.import_roots)
    print(json.dumps(asdict(probe)) if options.curves else _text(options.name, probe))
    return 0


def _text(name: str, probe: Probe) -> str:
    truth = f"{probe.reference} in float64" if probe.reference else "the same op in float64"
    lines = [
        f"{name}: {probe.input}, from {probe.low:g} to {probe.high:g}",
        f"Inaccurate is over 1% (in bf16, 3%) off {truth}.",
    ]
    width = max(len(trace.variant) for trace in probe.traces) + 2
    case = None
    for trace in probe.traces:
        if trace.case != case:
            case = trace.case
            lines += ["", case]
        lead = f"  {trace.variant:<{width}}{trace.precision}  "
        lines.append(lead + f"\n{' ' * len(lead)}".join(trace.findings))
    return "\n".join(lines)
