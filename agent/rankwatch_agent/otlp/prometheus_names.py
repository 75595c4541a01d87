"""The names that Prometheus gives to what it receives as OTLP, under its default translation strategy."""

import functools
import re

_UNITS = {
    "d": "days",
    "h": "hours",
    "min": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
    "By": "bytes",
    "KiBy": "kibibytes",
    "MiBy": "mebibytes",
    "GiBy": "gibibytes",
    "TiBy": "tibibytes",
    "KBy": "kilobytes",
    "MBy": "megabytes",
    "GBy": "gigabytes",
    "TBy": "terabytes",
    "m": "meters",
    "V": "volts",
    "A": "amperes",
    "J": "joules",
    "W": "watts",
    "g": "grams",
    "Cel": "celsius",
    "Hz": "hertz",
    "1": "",
    "%": "percent",
}
_PER_UNITS = {"s": "second", "m": "minute", "h": "hour", "d": "day", "w": "week", "mo": "month", "y": "year"}


@functools.lru_cache(4096)
def metric_name(name: str, unit: str, kind: str) -> str:
    """`kind` is "counter" for a monotonic sum, "gauge" for a gauge, and anything else otherwise."""
    words = _words(name)
    main, _, per = (part.strip() for part in unit.partition("/"))
    main_suffix = "" if "{" in main else "_".join(_words(_UNITS.get(main, main)))
    per_suffix = "" if "{" in per or not per else "_".join(["per", *_words(_PER_UNITS.get(per, per))])
    words += [suffix for suffix in (main_suffix, per_suffix) if suffix and suffix not in words]
    if last := "total" if kind == "counter" else "ratio" if (kind, unit) == ("gauge", "1") else None:
        words = [*(word for word in words if word != last), last]
    joined = "_".join(words)
    return f"_{joined}" if joined[:1].isdigit() else joined


@functools.lru_cache(4096)
def label_name(key: str) -> str:
    name = re.sub("[^A-Za-z0-9]", "_", key)
    return re.sub("^(?=[0-9])|^_(?!_)", "key_", name)


def _words(text: str) -> list[str]:
    return re.findall("[A-Za-z0-9:]+", text)
