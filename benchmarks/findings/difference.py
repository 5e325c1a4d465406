"""How two answers about one log differ."""

import math
from collections.abc import Iterator
from typing import Any

Answer = dict[str, Any]


def lines(old: Answer, new: Answer) -> Iterator[str]:
    before, after = _by_identity(old), _by_identity(new)
    for key in sorted(before.keys() | after.keys()):
        was, now = before.get(key), after.get(key)
        title = f"{key[1]} at step {key[0]}"
        if was is None or now is None:
            finding = was or now or {}
            yield f"{'-' if was else '+'} {finding['severity']} {title}: {finding['message']}"
        elif was["severity"] != now["severity"]:
            yield f"! {title}: {was['severity']} -> {now['severity']}: {now['message']}"
        elif changes := _changes(was["evidence"], now["evidence"]):
            yield f"~ {title}: {changes}"
        elif was["message"] != now["message"]:
            yield f"~ {title}: {was['message']} -> {now['message']}"
    for was, now in zip(old["opening"], new["opening"], strict=True):
        if was != now:
            yield f"> {was} -> {now}"


def _by_identity(answer: Answer) -> dict[tuple[int, str, int], dict[str, Any]]:
    """A step can have several findings of one code, which are then numbered."""
    findings: dict[tuple[int, str, int], dict[str, Any]] = {}
    for finding in sorted(answer["findings"], key=lambda f: str(f["evidence"].get("origin"))):
        place = finding["step"], finding["code"]
        findings[(*place, sum(key[:2] == place for key in findings))] = finding
    return findings


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    keys = [key for key in old | new if not _is_same(old.get(key), new.get(key))]
    return ", ".join(f"{key} {old.get(key)!s:.60} -> {new.get(key)!s:.60}" for key in keys)


def _is_same(old: Any, new: Any) -> bool:
    """But for rounding, since a sum may be taken in another order."""
    return math.isclose(old, new) if type(old) is type(new) is float else old == new
