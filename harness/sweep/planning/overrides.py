"""Reading a sweep's overrides: which seeds, which variants, and which settings to cross."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException

from ...core.errors import UsageError
from . import numerals
from .schema import COUNTS

MAX_RUNS = 100_000
MAX_SETTINGS = 1_000
MAX_SEED = 2**32 - 1

_SEED_FORMS = "Write seed=3, seed=0..19, seed=1,5,9 or 'seed=range(20)'."
_ONE_FOR_ALL = ("workers", "force", "time_limit", "max_snapshot_mb", "max_output_mb", "hydra")


@dataclass(frozen=True)
class Overrides:
    seeds: list[int] | None
    variants: list[str] | None
    combinations: list[list[str]]  # the other overrides, once for each point of their grid


def parse(words: Sequence[str]) -> Overrides:
    seeds = variants = None
    axes: dict[str, list[str]] = {}
    for word in words:
        key, _, value = word.partition("=")
        if key in axes or (key == "seed" and seeds) or (key == "variant" and variants):
            raise UsageError(f"{key} is given twice. To sweep it, list its values: {key}=A,B")
        if key == "seed":
            seeds = parse_seeds(value)
        elif key == "variant":
            variants = list(dict.fromkeys(name.strip(" '\"") for name in value.split(",")))
        else:
            axes[key] = [_with_whole_count(choice) for choice in _choices(word)]
    if (count := math.prod(map(len, axes.values()))) > MAX_SETTINGS:
        raise _too_large(f"{count:,} combinations of settings", MAX_SETTINGS)
    return Overrides(seeds, variants, [list(point) for point in product(*axes.values())])


def parse_seeds(text: str) -> list[int]:
    """`3`, `0..19` with both ends, Python's `range(...)`, or several of these with commas."""
    spans = [_span(part.strip(), text) for part in re.split(r",(?![^(]*\))", text.strip("[]'\""))]
    if not all(spans):
        raise UsageError(f"seed={text} is an empty range. {_SEED_FORMS}")
    if not all(0 <= end <= MAX_SEED for span in spans for end in (span[0], span[-1])):
        raise UsageError(f"seed={text}: seeds must be from 0 to {MAX_SEED}, at most {MAX_RUNS:,}.")
    check_size(sum(map(len, spans)))
    return list(dict.fromkeys(seed for span in spans for seed in span))


def check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise _too_large(f"{runs:,} runs or more", MAX_RUNS)


def _span(part: str, text: str) -> range:
    try:
        if call := re.fullmatch(r"range\((.*)\)", part):
            return range(*map(int, call[1].split(",")))
        first, dots, last = part.partition("..")
        return range(int(first), int(last if dots else first) + 1)
    except (TypeError, ValueError):
        raise UsageError(f"seed={text} does not give whole numbers. {_SEED_FORMS}") from None


def _choices(word: str) -> list[str]:
    if word.startswith(("scenario.scheduler.", "scenario.scheduler={")):
        word = f"++{word}"  # an optional section, whose keys the schema cannot know
    try:
        override = OverridesParser.create().parse_overrides([word])[0]
    except HydraException as error:
        raise UsageError(
            f"cannot read {word!r} as KEY=VALUE: {str(error).splitlines()[0]}. "
            "Quote a value that holds spaces or signs, as in \"key='a b'\"."
        ) from error
    if not override.is_sweep_override():
        return [word]
    key = override.get_key_element()
    for text in map(",".join, pairwise(word.partition("=")[2].split(","))):
        if numerals.is_split_number(text):
            raise UsageError(f"{key}: {text} would sweep two values. {numerals.COMMA_CURE}")
    if re.split(r"[./]", override.key_or_group)[0] in _ONE_FOR_ALL:
        raise UsageError(f"{key} takes one value for the whole sweep, not {word}.")
    return [f"{key}={value}" for value in dict.fromkeys(_swept_values(override, word))]


def _with_whole_count(word: str) -> str:
    """To Hydra 1e4 is a float, which the schema would refuse as a number of steps."""
    key, _, value = word.partition("=")
    field = re.fullmatch(r"\+*scenario\.(?:variants\.[^.]+\.)?(\w+)", key)
    count = numerals.whole(value) if field and field[1] in COUNTS else None
    return word if count is None else f"{key}={count}"


def _swept_values(override: Override, word: str) -> list[str]:
    sweep = override.value()
    if isinstance(sweep, RangeSweep):
        count = ((sweep.stop or 0) - (sweep.start or 0)) / sweep.step if sweep.step else 0
        if count <= 0:
            raise UsageError(f"{word} is an empty range. Its end must lie beyond its start.")
        if count > MAX_SETTINGS:
            raise _too_large(f"{count:,.0f} combinations of settings", MAX_SETTINGS)
    try:
        return list(override.sweep_string_iterator())
    except HydraException as error:
        raise UsageError(f"cannot sweep {word}. List the values, or use range().") from error


def _too_large(what: str, limit: int) -> UsageError:
    return UsageError(f"this sweep has {what}, over the limit of {limit:,}. Split it up.")
