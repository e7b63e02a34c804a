"""Dates count in Unix seconds, and durations in seconds. A column's kind says which it held."""

import datetime
from typing import Any

import numpy as np

NUMBER, TEXT, DURATION = "numbers", "text", "durations"
# A time without a zone is read as UTC, so those two kinds can meet. So can any two with a zone.
NAIVE, UTC, ZONED = "times without a zone", "times in UTC", "times with a zone"
DATES = NAIVE, UTC, ZONED
_CLASHES = [{NAIVE, ZONED}, *({date, other} for date in DATES for other in (DURATION, TEXT))]

# The Unix times of 1973 to 5138. Years, day numbers and digits such as 20200107 are smaller, and
# milliseconds are larger.
USUAL_SECONDS = 1e8, 1e11
# Times may be rounded by this share of their mean spacing.
MAX_ROUNDING = 0.01

_EPOCH, _SECOND = np.datetime64(0, "s"), np.timedelta64(1, "s")


def zone_kind(zone: object) -> str:
    """Return the kind of a time in this zone."""
    return NAIVE if zone is None else UTC if str(zone) == "UTC" else ZONED


def clash(*kinds: str) -> bool:
    """Return whether values of these kinds cannot stand in one column."""
    return any(pair <= set(kinds) for pair in _CLASHES)


def as_seconds(times: np.ndarray, name: str) -> tuple[np.ndarray, str]:
    """Convert an array of NumPy's dates or durations, in any unit, and return its kind."""
    if times.dtype.kind == "m":
        return times / _SECOND, DURATION
    seconds = (times - _EPOCH) / _SECOND
    known = times[~np.isnat(times)]
    spacing = np.ptp(known) / _SECOND / known.size if known.size else 0
    if spacing and np.spacing(np.nanmax(abs(seconds))) > MAX_ROUNDING * spacing > 0:
        raise ValueError(
            f"The times in `{name}` lie too close together for float64 to tell them apart as Unix "
            "seconds. Subtract a starting time, and pass the durations."
        )
    return seconds, NAIVE


def as_number(entry: Any) -> tuple[float, str | None]:
    """Convert one Python object, and return its kind. A gap has none."""
    entry = getattr(entry, "start_time", entry)  # a pandas period
    same = entry == entry  # false for NaN and NaT, and no flag at all for pandas' NA
    if entry is None or not (isinstance(same, bool | np.bool_) and same):
        return np.nan, None
    if isinstance(entry, datetime.datetime):
        return entry.replace(tzinfo=entry.tzinfo or datetime.UTC).timestamp(), zone_kind(
            entry.tzinfo
        )
    if isinstance(entry, datetime.date | np.datetime64):
        return (np.datetime64(entry) - _EPOCH) / _SECOND, NAIVE
    if isinstance(entry, datetime.timedelta | np.timedelta64):
        return np.timedelta64(getattr(entry, "asm8", entry)) / _SECOND, DURATION
    return float(entry), TEXT if isinstance(entry, str | bytes) else NUMBER


def look_like_dates(seconds: Any) -> Any:
    """Return which numbers are usual Unix times."""
    return (abs(seconds) > USUAL_SECONDS[0]) & (abs(seconds) < USUAL_SECONDS[1])


def describe(number: float, kind: str) -> str:
    """Return a value of a column as text. A duration takes the largest unit that it fills twice."""
    if kind in DATES and abs(number) < USUAL_SECONDS[1]:
        return str(np.datetime64(round(number), "s")).replace("T", " ") + " UTC" * (kind != NAIVE)
    if kind != DURATION:
        return f"{number:.5g}"
    units = {"years": 365.25 * 86_400, "days": 86_400, "hours": 3600, "minutes": 60}
    unit, size = next(((k, v) for k, v in units.items() if abs(number) >= 2 * v), ("seconds", 1))
    return f"{number / size:.5g} {unit}"
