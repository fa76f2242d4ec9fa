import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.errors import UsageError
from harness.core.scenario import Scenario, apply_variant
from harness.sweep.launching.preflight import check_targets
from harness.sweep.launching.workers import call_in_subprocess
from harness.sweep.planning.overrides import parse_seeds
from harness.sweep.planning.yaml_files import read_scenario
from tests.support import HARNESS, planned

TOY = Path("scenario/toy.yaml")


def specs(*words, **options):
    return planned("seed=0", *words, **options)


def fingerprint(*words, **options):
    (found,) = {spec.settings for spec in specs("scenario=toy", *words, **options)}
    return found


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 1000), st.integers(0, 50))
def test_every_way_to_write_seeds_agrees(first, more):
    last = first + more
    expected = list(range(first, last + 1))
    forms = [f"{first}..{last}", f"range({first}, {last + 1})", ",".join(map(str, expected))]
    assert [parse_seeds(form) for form in [*forms, ",".join(forms)]] == [expected] * 4


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("0123456789.,-()range _e", max_size=14))
def test_any_seed_text_gives_seeds_or_a_clear_error(text):
    try:
        seeds = parse_seeds(text)
    except UsageError:
        return
    assert seeds
    assert min(seeds) >= 0
    assert len(set(seeds)) == len(seeds)


def test_a_variant_adds_or_replaces_each_argument_whole():
    scenario = {
        "task": {"width": 4, "op": {"_target_": "a", "eps": 1}},
        "steps": 5,
        "variants": {"safe": {"task": {"op": {"_target_": "b"}, "new": 1}, "steps": 6}},
    }
    expected = {"task": {"width": 4, "op": {"_target_": "b"}, "new": 1}, "steps": 6}
    assert apply_variant(scenario, "safe") == Scenario(**expected)


def test_optional_keys_need_no_plus(folder):
    words = (
        "clip_grad_norm=1",
        "precision=bf16",
        "min_score=0",
        "scheduler._target_=a.B",
        "description=x",
    )
    spec, _ = specs("scenario=toy", *(f"scenario.{word}" for word in words))
    assert (spec.config["clip_grad_norm"], spec.config["scheduler"]) == (1.0, {"_target_": "a.B"})


def test_without_naive_and_safe_every_variant_runs(folder):
    TOY.write_text(TOY.read_text().replace("naive:", "off:").replace("safe:", "1e-3:"))
    assert [spec.variant for spec in specs("scenario=toy")] == ["off", "1e-3"]


def test_a_scenario_can_interpolate_the_seed(folder):
    first, second = planned(
        "scenario=toy", "seed=3,4", "variant=safe", "+scenario.task.width=${seed}"
    )
    assert (first.config["task"]["width"], second.config["task"]["width"]) == (3, 4)
    assert first.settings == second.settings


def test_the_fingerprint_covers_config_source_and_device(folder):
    plain = fingerprint()
    assert plain == fingerprint("variant=safe", "workers=3", "scenario.description=words")
    assert plain not in (fingerprint("scenario.steps=31"), fingerprint(device="cuda"))

    elsewhere = shutil.move(shutil.copytree(folder, folder.parent / "copy"), folder / "conf")
    TOY.unlink()
    code = Path(elsewhere, "toy.py")
    code.write_bytes(code.read_bytes().replace(b"\n", b"\r\n"))
    assert fingerprint(config_dir=Path("conf")) == plain


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("data_seed: 0", "data_seed: '${seed}'", False),
        ("weights: {a: 1, b: 2}", "weights: {b: 2, a: 1}", False),
        ("layers: [{a: 1, b: 2}]", "layers: [{b: 2, a: 1}]", False),
        ("a: {x: 1, y: 2}, b: {p: 1, q: 2}", "b: {p: 1, q: 2}, a: {x: 1, y: 2}", True),
    ],
)
def test_the_fingerprint_sees_all_that_the_task_can(folder, one, other, is_same):
    def with_arguments(arguments, text=TOY.read_text()):  # noqa: B008
        TOY.write_text(text.replace("toy.Toy", f"toy.Toy, {arguments}"))
        return fingerprint()

    assert (with_arguments(one) == with_arguments(other)) == is_same


def test_a_scripts_argument_that_takes_the_seed_changes_the_fingerprint(folder):
    TOY.write_text("script: toy.py\nargs: [--seed, 0]")
    fixed = fingerprint()
    TOY.write_text("script: toy.py\nargs: [--seed, '${seed}']")
    assert fingerprint() != fixed


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ("params: {lr: 1}", "nothing uses params.lr"),
        ("params: {seed: 1}\nargs: ['{seed}']", "params.seed needs another name"),
        ("params: {lr: [1]}\nargs: ['{lr}']", "params.lr must be a number"),
        ("params:\n  lr: 0,001\nargs: ['{lr}']", "params.lr holds 0,001"),
        ("env: [A]", "env must be names with their text"),
        ("env: {A=B: 1}", "cannot be set as a variable"),
        ("command: [python, toy.py]", "not both"),
    ],
)
def test_a_bad_script_scenario(folder, cli, keys, phrase):
    TOY.write_text(f"script: toy.py\n{keys}")
    cli("scenario=toy").refused("toy.yaml", phrase)


def test_the_fingerprint_follows_imports_without_running_them(folder):
    Path("helpers").mkdir()
    Path("helpers/__init__.py").write_text("raise SystemExit")
    Path("helpers/ops.py").write_text("def f():\n    from . import constants")
    Path("helpers/constants.py").write_text("EPS = 1")
    Path("helpers/unused.py").write_text("")
    Path("toy.py").write_text("import torch\nfrom helpers.ops import f")
    before = fingerprint()
    Path("helpers/unused.py").write_text("X = 1")
    assert fingerprint() == before
    Path("helpers/constants.py").write_text("EPS = 2")
    assert fingerprint() != before


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16, big end first": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "short exponent": lambda text: text.replace("1.0e-2", "1e-2").encode(),
    "document marks": lambda text: f"---\n{text}\n...\n".encode(),
    "count with an exponent": lambda text: text.replace("steps: 30", "steps: 3e1").encode(),
    "quoted number": lambda text: text.replace("steps: 30", 'steps: "30"').encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_yaml_as_people_save_it(folder, save):
    clean, text = fingerprint(), TOY.read_text()
    TOY.unlink()
    TOY.with_suffix(".yml").write_bytes(save(text))
    assert fingerprint() == clean


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("  naive", "\tnaive", "not tabs"),
        ("steps: 30", "steps:\xa030", "no-break spaces"),
        ("steps:", "step:", "Did you mean 'steps'"),
        ("steps: 30", "", "steps is missing"),
        ("steps: 30", "steps: 30\nsteps: 40", "duplicate key"),
        ("steps: 30", "steps: lots", "lots"),
        ("steps: 30", "steps: ${nothing}", "nothing"),
        ("steps: 30", "steps: 30 # caf\udce9", "line 3, is not UTF-8"),
        ("steps: 30", "steps: 30\n\x1a", "control character U+001A"),
        ("steps: 30", "steps: !!int lots", "lots"),
        ("steps: 30", "steps: 0100", "line 3: steps is 0100, which YAML reads in base 8"),
        ("steps: 30", "steps: 10,000", "steps holds 10,000"),
        ("steps: 30", "steps: 1.000", "steps"),
        ("steps: 30", "steps: 1.25e1", "steps"),
        ("toy.Toy", "toy.Toy, ratio: 16:9", "task.ratio is 16:9, which YAML reads in base 60"),
        ("safe: {", "safe: {steps: 010, ", "variants.safe.steps is 010"),
        ("1.0e-2", "0,001", "line 2: optimizer.lr holds 0,001"),
        ("1.0e-2", "1,5e-3", "optimizer.lr holds 1,5e-3"),
        ("1.0e-2", "[0,001]", "decimal comma"),
        ("steps: 30", "steps: 30\nscheduler:\n  gamma: 0,05", "scheduler.gamma holds 0,05"),
        ("steps: 30", "steps: 30\n#" + "x" * 2**20, "1 MiB"),
        ("safe: {task:", "safe: {tusk:", "variant safe: unknown key 'tusk'"),
        ("_target_: toy.Toy", "target: toy.Toy", "task needs a _target_"),
        ("steps: 30", "steps: 30\nscript: toy.py", "no effect on a script"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_named_with_its_cause(folder, old, new, phrase):
    TOY.write_bytes(TOY.read_text().replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(UsageError, match=r"toy\.yaml") as refusal:
        specs("scenario=toy")
    assert phrase in str(refusal.value)


def test_a_name_that_clashes_with_a_built_in_one(folder, cli):
    shutil.copy(TOY, "scenario/nber_loss.yaml")
    cli("scenario=nber_loss").refused("scenario/nber_loss.yaml", "built-in")
    assert "cannot be used" in cli.ok("list").out
    assert specs("scenario=toy")


def test_merged_args_and_variant_names_stay_as_typed(folder):
    Path("scenario/mine.yaml").write_text(
        "script: toy.py\n"
        "variants:\n"
        "  <<: {off: &a {args: [1e-3, no, 007, 0100, 1:30]}, on: {<<: *a, threads: 2}}\n"
        "  again: {<<: [{min_score: 1}, *a]}\n"
    )
    assert {spec.variant: spec.effective.args for spec in specs("scenario=mine")} == {
        name: ["1e-3", "no", "007", "0100", "1:30"] for name in ("off", "on", "again")
    }


def nested_aliases(level, depth):
    lines = [f"  a{n + 1}: &a{n + 1} {level.replace('*', f'*a{n}')}\n" for n in range(depth)]
    return "task:\n  a0: &a0 {x: 1}\n" + "".join(lines)


@pytest.mark.parametrize(
    "text",
    [nested_aliases("[*, *]", 14), nested_aliases("{<<: [*, *]}", 16), "task: &a {x: *a}"],
    ids=["lists", "merges", "a cycle"],
)
def test_aliases_that_expand_hugely_are_refused(folder, text):
    TOY.write_text(text)
    with pytest.raises(UsageError, match=r"toy\.yaml.* alias"):
        read_scenario(TOY)


def test_a_bad_file_hinders_no_other_scenario(folder, cli):
    Path("scenario/tagged.yaml").write_text("steps: !!bool maybe")
    Path("scenario/folder.yaml").mkdir()
    Path("scenario/link.yaml").symlink_to("gone.yaml")
    assert specs("scenario=toy")
    listed = cli.ok("list").out
    assert listed.count("cannot be used") == 3
    assert "toy" in listed


def test_only_the_chosen_file_and_its_bases_are_read(folder, monkeypatch):
    Path("scenario/longer.yml").write_text("defaults: [toy.yaml, _self_]\nsteps: 40")
    Path("scenario/longest.yaml").write_text("defaults: [longer, _self_]\nthreads: 2")
    Path("scenario/other.yaml").write_text("steps: 1")
    read = set()
    monkeypatch.setattr(
        "harness.sweep.planning.yaml_files.read_scenario",
        lambda file: read.add(file.stem) or read_scenario(file),
    )
    config = specs("scenario=longest")[0].effective
    assert (config.task["_target_"], config.steps, config.threads) == ("toy.Toy", 40, 2)
    assert read == {"longest", "longer", "toy"}


def test_a_count_may_have_an_exponent(folder):
    TOY.write_text(TOY.read_text().replace("safe: {", "safe: {steps: 2.5e3, "))
    found = specs("scenario=toy", "scenario.steps=1e4,2e4")
    assert [repr(spec.effective.steps) for spec in found] == ["10000", "2500", "20000", "2500"]


def test_what_only_resembles_a_mistyped_number_is_kept(folder):
    typed = "a: [128,64], b: 007, c: '0100', d: '0,001', e: 0x10, f: 0.010, g: 1e4"
    TOY.write_text(TOY.read_text().replace("toy.Toy", f"toy.Toy, {typed}"))
    _, *values = specs("scenario=toy")[0].config["task"].values()
    assert repr(values) == "[[128, 64], 7, '0100', '0,001', 16, 0.01, 10000.0]"
    for swept in ("0,1", "0,0.01", "01,02", "1,5e-3"):
        assert len(specs("scenario=toy", "variant=safe", f"+scenario.task.h={swept}")) == 2


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("1.0e-2", '"1e-3"', "optimizer.lr takes a number"),
        ("1.0e-2", "1.0e-2, betas: [0.9, '0.99']", "optimizer.betas takes a number"),
        ("toy.Toy", "toy.Toy, blank: '0,5'", "task.blank takes a number.*decimal comma"),
        ("safe: {", "safe: {optimizer: {eps: '1e-4'}, ", "optimizer.eps takes a number"),
    ],
)
def test_text_in_place_of_a_number_is_refused_before_any_run(folder, old, new, phrase):
    TOY.write_text(TOY.read_text().replace(old, new))
    with pytest.raises(UsageError, match=phrase):
        call_in_subprocess(check_targets, specs("scenario=toy"))


def test_digits_stay_text_for_an_argument_that_may_take_text(folder):
    Path("named.py").write_text(
        "import toy\n"
        "class Named(toy.Toy):\n"
        "    def __init__(self, root, a, b: int | str = 0, c='x', width=4): ...\n"
    )
    typed = "named.Named, a: '007', b: '1', c: '0,1', width: auto"
    TOY.write_text(TOY.read_text().replace("toy.Toy", typed))
    call_in_subprocess(check_targets, specs("scenario=toy"))


@pytest.mark.parametrize(
    "word",
    ["scenario.optimizer.lr=1,2", "+scenario.task.width=3", "scenario.scheduler.gamma=0.5"],
)
@pytest.mark.parametrize("text", ["script: toy.py", "variants: {a: {script: toy.py}}"])
def test_a_task_key_on_a_script_points_to_params(folder, text, word):
    Path("scenario/mine.yaml").write_text(text)
    with pytest.raises(UsageError, match="no effect on a script") as refusal:
        specs("scenario=mine", word)
    *keys, sweep = re.search(
        "(params: .*) and (args: .*), and sweep (.*).", str(refusal.value)
    ).groups()
    Path("scenario/mine.yaml").write_text("\n".join([text, *keys]))
    assert [spec.effective.params["lr"] for spec in specs("scenario=mine", sweep)] == [0.1, 0.2]


def test_a_key_in_a_section_that_the_file_lacks(folder):
    with pytest.raises(UsageError, match=r"toy\.yaml has no probe"):
        specs("scenario=toy", "scenario.probe.op=root")


def test_an_accent_in_an_ascii_locale(folder):
    TOY.write_text(TOY.read_text() + "description: café", encoding="utf-8")
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def printed(*words):
        return subprocess.check_output([*HARNESS, *words], env=ascii_only)

    config = yaml.safe_load(printed("scenario=toy", "device=cpu", "--cfg", "job"))
    assert config["scenario"]["description"] == "café"
    assert rb"caf\xe9" in printed("list")


def test_terminal_codes_in_an_exception_are_left_out(folder):
    message = "\x1b[1;31mno\x1b[0m \x1b]8;;file:x\x1b\\data\x1b]8;;\x07\x08"
    Path("toy.py").write_text(f"raise ValueError({message!r})")
    with pytest.raises(UsageError, match=r"ValueError: no data \(at"):
        call_in_subprocess(check_targets, specs("scenario=toy"))
