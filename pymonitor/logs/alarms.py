"""Lines of console output that tell of trouble in words."""

import re

_NAN = re.compile(r"(?<![\w/.-])[-+]?nan\b(?![/.-]\w)", re.IGNORECASE)
_NOT_FINITE = re.compile(
    r"\b(nans?|inf|infinite|non-?finite|not finite|FloatingPointError|loss scale)\b", re.IGNORECASE
)
_EXCEPTION = re.compile(
    r"^(\[\w+\]: ?)?([\w.]+\.)?\w+(Error|Exception)(:(?! *[\d.e+-]+%?$)|$)"
    r"|^Exception: |^Segmentation fault|^Killed$"
)
_SAYS_NAN = re.compile(
    r"loss (is|was|became|becomes|went|has become) (nan|inf|infinite|not finite|non-?finite)\b"
    r"|invalid loss, terminating"
    r"|\b(nan|non-?finite) (training )?loss (was )?(detected|encountered|during)"
    r"|\b(nan|non-?finite)\b.*\b(stopping|terminating|aborting|exiting)\b"
    r"|is not finite.*signaling trainer to stop",
    re.IGNORECASE,
)
_NOT_OF_TRAINING = re.compile(r"\b(if|when|val|valid|validation|eval|evaluation|test)\b")
# Such as Megatron's "number of nan iterations: 0", or a setting.
_COUNT_OR_SETTING = re.compile(r"nan[\w ]*['\"]?\s*[:=|]\s*(\d|true|false|none)", re.IGNORECASE)


def kind_of(line: str) -> str | None:
    """The `Alarm.kind` of a line that reports a failure."""
    if _EXCEPTION.match(line):
        return "nonfinite" if _NOT_FINITE.search(line) else "crash"
    is_said = _SAYS_NAN.search(line) and not _NOT_OF_TRAINING.search(line.lower())
    return "nonfinite" if is_said else None


def has_nan(line: str) -> bool:
    return bool(_NAN.search(line)) and not _COUNT_OR_SETTING.search(line)
