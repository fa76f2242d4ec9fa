"""Reading scenario files as people save them."""

from collections.abc import Iterator
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from ...core.errors import UsageError, unknown
from ...core.scenario import Config
from . import numerals
from .catalog import NAME, Catalog
from .schema import COUNTS, DEFAULTS

MAX_BYTES = 2**20
MAX_REPEATED = 50_000  # keys and values that aliases may add to those written out

_WORDS: dict[str, tuple[type, str]] = {
    "args": (list, 'a list of words, as in [--seed, "{seed}"]'),
    "command": (list, "a list of words, as in [python, -m, pkg.train]"),
    "env": (dict, 'names with their text, as in {OUT: "{run_dir}"}'),
}
_HINTS = {
    "\t": " Indent with spaces, not tabs.",
    "\xa0": " Replace its no-break spaces, as text from a web page has, with plain ones.",
    "```": " Remove the lines of ``` around it.",
}


def read_scenario(file: Path) -> Config:
    config, verbatim = _parse(_content(file), file)
    _check_keys(config, {*DEFAULTS, "defaults"}, file, "")
    _keep_words_as_typed(config, verbatim, file)
    _read_counts(config, verbatim)
    if "variants" in config:
        config["variants"] = _variants(config["variants"], verbatim.get("variants"), file)
    if config.get("description", "") is None:
        del config["description"]
    return dict(config)


def read_with_bases(chosen: Path, catalog: Catalog) -> dict[Path, Config]:
    """A scenario file, and those that it extends."""
    files, configs = [chosen], {}
    for file in files:
        configs[file] = read_scenario(file)
        for word in NAME.findall(str(configs[file].get("defaults", ""))):
            bases = catalog.files.get(word.removesuffix(".yaml"), [])
            files += [base for base in bases[:1] if base not in files]
    return configs


def _content(file: Path) -> bytes:
    try:
        if not file.is_file():
            raise UsageError(f"{file} is no file, or a link to none. Rename or remove it.")
        if file.stat().st_size > MAX_BYTES:
            raise UsageError(f"{file} is over the limit of 1 MiB for a scenario file.")
        return file.read_bytes()
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from error


def _parse(content: bytes, file: Path) -> tuple[Any, Any]:
    """The document as OmegaConf reads it, and again with every scalar as the text typed."""
    try:
        loader = get_yaml_loader()(content)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{file} must hold keys such as task, optimizer, steps and variants.")
        _check_aliases(root, file)
        # This also merges each `<<` into its mapping's node, so the second reading sees it too.
        parsed = loader.construct_document(root)
        for node, problem in _misread_numbers(root, ()):
            raise UsageError(f"{file}, line {node.start_mark.line + 1}: {problem}")
        config = OmegaConf.to_container(OmegaConf.create(parsed))
        return config, yaml.constructor.BaseConstructor().construct_document(root)
    except UsageError:
        raise
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply, or an alias holds itself.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{file}{_not_text(error, content)}") from error
    except Exception as error:  # a tag that misfits its value raises built-in kinds
        raise UsageError(f"{file} is not valid YAML: {_reason(error)}") from error


def _check_aliases(root: yaml.Node, file: Path) -> None:
    """Nodes share what an alias repeats, but OmegaConf would copy it each time."""
    written = 0

    @cache
    def expanded(node: yaml.Node) -> int:
        nonlocal written
        if isinstance(node, yaml.ScalarNode):
            size = 1 + len(node.value) // 100  # a long text counts as several
            written += size
            return size
        written += 1
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        return 1 + sum([expanded(child) for child in children])

    if expanded(root) - written > MAX_REPEATED:
        raise UsageError(
            f"{file}: its aliases repeat over {MAX_REPEATED:,} values. Nest fewer of them."
        )


def _misread_numbers(node: yaml.Node, path: tuple[str, ...]) -> Iterator[tuple[yaml.Node, str]]:
    """Where YAML reads a number that the writer is unlikely to mean."""
    within_variant = path[2:] if path[:1] == ("variants",) else path
    if within_variant in (("args",), ("command",), ("env",), ("description",)):  # these are text
        return
    key = ".".join(path)
    if isinstance(node, yaml.MappingNode):
        # In braces, the comma of {lr: 0,5} ends the entry, and leaves a key 5 with no value.
        for (name, left), (right, rest) in pairwise(node.value):
            if (text := _across_comma(left, right)) and rest.value == "":
                yield left, _has_comma(".".join((*path, name.value)), text)
        for name, value in node.value:
            yield from _misread_numbers(value, (*path, name.value))
    elif isinstance(node, yaml.SequenceNode):
        for left, right in pairwise(node.value):
            if (text := _across_comma(left, right)) and numerals.is_split_number(text):
                yield left, _has_comma(key, text)
        for item in node.value:
            yield from _misread_numbers(item, path)
    elif isinstance(node, yaml.ScalarNode) and not node.style:
        if numerals.is_split_number(node.value):
            yield node, _has_comma(key, node.value)
        elif node.tag.endswith((":int", ":float")) and (base := numerals.hidden_base(node.value)):
            cure = "Write the plain number, or quote it if it is text."
            yield node, f"{key} is {node.value}, which YAML reads in base {base}. {cure}"


def _across_comma(left: yaml.Node, right: yaml.Node) -> str | None:
    """The text of two numbers that nothing but a comma parts."""
    if right.start_mark.index != left.end_mark.index + 1:
        return None
    if not all(isinstance(side, yaml.ScalarNode) and not side.style for side in (left, right)):
        return None
    text = f"{left.value},{right.value}"
    return text if numerals.looks_numeric(text) else None


def _has_comma(key: str, text: str) -> str:
    return f"{key} holds {text}, which is no number. {numerals.COMMA_CURE}"


def _read_counts(config: Config, verbatim: Any) -> None:
    """To YAML 1e4 is a float, which the schema would refuse as a number of steps."""
    for key in config.keys() & COUNTS:
        if key in verbatim and (count := numerals.whole(str(verbatim[key]))) is not None:
            config[key] = count


def _variants(parsed: Any, verbatim: Any, file: Path) -> Config:
    if not isinstance(parsed, dict):
        raise UsageError(f"{file}: variants must map names to changes, as in `naive: {{}}`.")
    # YAML would read the names `off` and `1e-3` as False and 0.001.
    as_typed = verbatim if isinstance(verbatim, dict) and len(verbatim) == len(parsed) else parsed
    variants = {}
    for (name, typed), changes in zip(as_typed.items(), parsed.values(), strict=True):
        if not isinstance(changes or {}, dict):
            raise UsageError(f"{file}: variant {name} must hold scenario keys, or be {{}}.")
        variant = variants[str(name)] = changes or {}
        _check_keys(variant, DEFAULTS.keys() - {"variants", "probe"}, file, f"variant {name}: ")
        _keep_words_as_typed(variant, typed, file)
        _read_counts(variant, typed)
    return variants


def _check_keys(config: Config, known: set[str], file: Path, where: str) -> None:
    for key in config:
        if key not in known:
            raise UsageError(f"{file}: {where}{unknown('key', str(key), known)}")


def _keep_words_as_typed(config: Config, verbatim: Any, file: Path) -> None:
    """A script must get `1e-3`, `007` and `no`, not 0.001, 7 and False."""
    for key, (kind, form) in _WORDS.items():
        if key in config and key in verbatim:
            typed = kind() if config[key] is None else verbatim[key]
            words = typed.values() if isinstance(typed, dict) else typed
            if not isinstance(typed, kind) or not all(isinstance(word, str) for word in words):
                raise UsageError(f"{file}: {key} must be {form}.")
            config[key] = typed


def _not_text(error: yaml.reader.ReaderError, content: bytes) -> str:
    if error.encoding == "unicode":
        return (
            f" holds the control character U+{error.character:04X}, at position {error.position}. "
            "Remove it, and save the file as UTF-8."
        )
    line = content.count(b"\n", 0, error.position) + 1
    return f", line {line}, is not {error.encoding.upper()}. Save the file as UTF-8."


def _reason(error: Exception) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return str(error).partition("\n")[0]
    near = "".join(mark.buffer.splitlines()[: mark.line + 1])  # the parser may stumble lines later
    hint = "".join(cure for sign, cure in _HINTS.items() if sign in near)
    return f"line {mark.line + 1}: {getattr(error, 'problem', '')}.{hint}"
