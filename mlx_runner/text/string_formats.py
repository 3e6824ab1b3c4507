"""What llguidance's string formats let through, and parsers then refuse.

That is the year 0, 29 February in a common year, a 61st second, and a host name that is too long.
"""

import copy

from mlx_runner.text.schema import Schema, subschemas

YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
MULTIPLE_OF_FOUR = r"(0[48]|[2468][048]|[13579][26])"
LEAP_DAY = rf"(\d\d{MULTIPLE_OF_FOUR}|{MULTIPLE_OF_FOUR}00)-02-29"
DATE = rf"({YEAR}-((\d[013-9]|12)-\d\d|02-([01]\d|2[0-8]))|{LEAP_DAY})"
TIME = r"\d\d:\d\d:[0-5]"

ALSO: dict[str, Schema] = {
    "date": {"pattern": f"^{DATE}"},
    "time": {"pattern": f"^{TIME}"},
    "date-time": {"pattern": f"^{DATE}.{TIME}"},
    "hostname": {"maxLength": 253},
}


def with_exact_formats(schema: Schema) -> Schema:
    schema = copy.deepcopy(schema)
    for part in list(subschemas(schema)):
        also, others = ALSO.get(str(part.get("format"))), part.get("allOf", [])
        if also and isinstance(others, list):
            part["allOf"] = [*others, also]
    return schema
