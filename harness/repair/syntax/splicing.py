"""Putting new text into old, with just the parentheses that it needs."""

import ast
from collections.abc import Iterable
from typing import NamedTuple

from .source import parse


class Splice(NamedTuple):
    start: int
    end: int
    text: str
    is_expression: bool = False
    may_drop_parentheses: bool = False  # those that the old text needed


def spliced(text: str, splices: Iterable[Splice], is_expression: bool = False) -> str:
    """They must not overlap. Of those that start at one place, the first given comes first."""
    ordered = sorted(splices, key=lambda splice: splice[:2])
    # While one is tried, the others must leave the text valid.
    texts = [f"({each.text})" if each.is_expression else each.text for each in ordered]

    def whole() -> str:
        starts, ends = [s.start for s in ordered], [0, *(s.end for s in ordered)]
        kept = (text[end:start] for end, start in zip(ends, [*starts, None], strict=True))
        return "".join(old + new for old, new in zip(kept, [*texts, ""], strict=True))

    def meaning() -> str | None:
        try:
            return ast.dump(parse(f"({whole()}\n)" if is_expression else whole()))
        except SyntaxError:
            return None

    for at, splice in enumerate(ordered):  # a slice cannot stand in parentheses at all
        if splice.is_expression and not _is_valid(texts[at]):
            texts[at] = splice.text
    meant = meaning()
    for at, splice in enumerate(ordered):
        if not splice.is_expression:
            continue
        options = [splice, splice._replace(text=texts[at])]
        is_enclosed = text[splice.start - 1 : splice.start] + text[splice.end :][:1] == "()"
        if splice.may_drop_parentheses and is_enclosed:
            options.insert(0, splice._replace(start=splice.start - 1, end=splice.end + 1))
        for option in options:
            ordered[at], texts[at] = option, option.text
            if meaning() == meant:
                break
    return whole()


def _is_valid(text: str) -> bool:
    try:
        parse(text)
    except SyntaxError:
        return False
    return True
