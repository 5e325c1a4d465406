"""A log may have been misread, or a part of it could not be read."""

from pymonitor.diagnosis.registry import Check

CHECK = Check(
    code="uncertain_reading",
    reads=("curve",),
    headline="the log may have been misread",
    advice="Check which columns were read",
    role="symptom",
    precedence=200,
)
