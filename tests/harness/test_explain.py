import json
import re
import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.support import HARNESS

CASES = Path(__file__).with_name("cases")
LOOP = """
model = torch.nn.Linear(3, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range({steps}):
    opt.zero_grad()
    model(torch.randn(4, 3) * {keep}).square().sum().sqrt().backward()
    opt.step()
"""
PHRASES = {
    "sgd_divergence": ["[divergence]", "step 6: loss"],
    "csv_missing_value": ["[bad data]", "shape [8, 2]", "rows [5]", "at [93, 1]"],
    "distill_empty_response": ["[0/0]", "harmless: -inf from masked_fill"],
    "adam_fp16_eps": ["[epsilon underflow]", "float16"],
    "normalize_zero_fp16": ["[epsilon underflow]"],
    "checkpointed_decay": ["[masked branch]", "in module mixer"],
    "mha_left_padding": ["[fully masked row]", "in module attention"],
    "all_targets_ignored": ["[empty reduction]"],
    "acos_saturated_cosine": ["[edge of domain]", "forward input = "],
    "vae_logvar_overflow": ["[overflow]", "variance = logvar.exp()", "path: sqrt"],
    "accumulation": ["step 9 (after 2 optimizer updates)"],
    "harmless_log_beside_an_overflow": ["Confirmed by experiment", "from log at"],
    "compiled": ["replayed eagerly"],
    "scaler_hides_a_fault": ["[root at 0]", "skipped 16 steps"],
    "ok_own_check_that_skips": ["own check skipped 1 step with"],
    "own_check_that_breaks": ["its own check stopped it", "[log at 0]"],
}


def truth_of(script):
    for number, line in enumerate(script.read_text().splitlines(), 1):
        if label := re.search(r"# origin: (\w+) (\S+), step (\d+)", line):
            return int(label[3]), label[1], label[2], script.name, number
    return None


def found_in(diagnosis):
    if not diagnosis["failed"]:
        return None
    origin = diagnosis["origin"] or {}
    return diagnosis["step"], *(origin.get(key) for key in ("phase", "op", "file", "line"))


def write(folder, text, keep=None, steps=400):
    loop = LOOP.format(keep=keep, steps=steps) if keep else ""
    script = folder / "train.py"
    script.write_text("import torch\n" + textwrap.dedent(text) + loop)
    return script


@pytest.mark.parametrize("script", sorted(CASES.glob("*/*.py")), ids=lambda path: path.stem)
def test_names_the_origin_and_says_why(cli, forked_scripts, script, tmp_path):
    file, truth = tmp_path / "diagnosis.json", truth_of(script)
    done = cli("explain", "--json", file, script)
    assert (found_in(json.loads(file.read_text())), done.status) == (truth, int(bool(truth)))
    said = " ".join(done.out.split())
    assert [phrase for phrase in PHRASES.get(script.stem, []) if phrase not in said] == []


@pytest.mark.parametrize("script", sorted(CASES.glob("frameworks/*.py")), ids=lambda p: p.stem)
def test_a_healthy_framework_script_stays_quiet_even_traced(cli, forked_scripts, script):
    assert not cli.diagnose("explain", "--trace-all", script, "--healthy")["failed"]


def test_runs_a_script_as_python_would_and_stops_it(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "sibling.py").write_text("NAME = 'sibling'")
    prelude = """
        import sys, sibling, __main__
        print(__name__, sibling.NAME, __main__.__file__ == __file__, sys.argv, flush=True)
    """
    script = write(tmp_path / "code", prelude, keep="(step != 3)")
    script.write_text(script.read_text() + "print('the end')")
    command = [*HARNESS, "explain", "--json", "out.json", "code/train.py", "--json", "a b", "$HOME"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert (
        done.stdout.count("__main__ sibling True ['code/train.py', '--json', 'a b', '$HOME']") == 1
    )
    assert "the end" not in done.stdout
    assert json.loads((tmp_path / "out.json").read_text())["origin"]["op"] == "sqrt"


@pytest.mark.parametrize(
    ("prelude", "draw"),
    [
        ("", "torch.rand(())"),
        ("import numpy; rng = numpy.random.default_rng()", "rng.random()"),
        ("import random; rng = random.Random()", "rng.random()"),
        ("import time; torch.manual_seed(time.time_ns())", "torch.rand(())"),
    ],
)
def test_a_script_without_a_fixed_seed_repeats(cli, forked_scripts, tmp_path, prelude, draw):
    script = write(tmp_path, prelude, keep=f"({draw} > 0.05)", steps=2000)
    diagnosis = cli.diagnose("explain", script)
    assert diagnosis["origin"]["op"] == "sqrt"
    assert not any("repeat" in note for note in diagnosis["notes"])


def test_a_missing_script(cli):
    cli("explain", "nowhere.py").refused("there is no script nowhere.py")


def test_a_script_that_never_trains(cli, forked_scripts, tmp_path):
    cli("explain", write(tmp_path, "print(torch.ones(1))")).refused("never called backward()")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{}['key']", "KeyError: 'key'"),
        ("torch.ones(1).mul(torch.inf).bool()\ntorch.linalg.cholesky(-torch.eye(2))", "definite"),
        ("mask = torch.full((2,), -torch.inf)\nassert len(mask) == 3, 'short'", "short"),
        ("gaps, x = torch.ones(2) * torch.nan, torch.ones(2)\nassert (x > 1).all(), 'low'", "low"),
        ("gaps = torch.ones(2) * torch.nan\nassert gaps.shape == (3,), 'short'", "short"),
        ("gaps = torch.ones(1) * torch.nan\ntorch.nn.Embedding(1, 1)(torch.tensor(5))", "range"),
        ("mask = torch.ones(2) * -torch.inf\nint(float('nan'))", "NaN to integer"),
        ("torch.full((2,), torch.nan) @ torch.ones(3)", "RuntimeError"),
    ],
)
def test_another_crash_shows_its_traceback(cli, forked_scripts, tmp_path, line, message):
    done = cli("explain", write(tmp_path, line))
    assert done.status == 2
    assert 'train.py", line' in done.err
    assert message in done.err.splitlines()[-1]
    assert "harness/scripts" not in done.err


def test_json_never_overwrites_a_script(cli, tmp_path):
    script = write(tmp_path, "")
    cli("explain", "--json", script, script).refused("will not overwrite")
