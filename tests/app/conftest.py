import shutil
from contextlib import chdir

import pytest
import yaml

from tests.support import ROOT, call_main

HOSTILE = "**b** ![i](http://127.0.0.1:9/i.png) <img src=x onerror=alert(1)> :smile:"


@pytest.fixture(scope="session")
def swept(tmp_path_factory, empty_database):
    """A results folder that a real sweep made. One variant has a hostile name, and breaks."""
    folder = tmp_path_factory.mktemp("swept") / "project"
    shutil.copytree(ROOT / "tests/toy", folder)
    shutil.copy(empty_database, folder)
    file = folder / "scenario/toy.yaml"
    config = yaml.safe_load(file.read_text())
    variants = config["variants"]
    variants[HOSTILE] = {"task": {**variants["safe"]["task"], "blank": HOSTILE}}
    file.write_text(yaml.safe_dump({**config, "probe": {"op": "root", "range": [0, 4]}}))
    sweep = ["scenario=toy", "seed=0..7", f"variant=naive,safe,{HOSTILE}"]
    with chdir(folder):
        assert call_main(*sweep, "scenario.optimizer.lr=1e-3,1e-2") == 1
    return folder
