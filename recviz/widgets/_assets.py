"""The dashboard's script and style, and plotly.js, read from the installed packages."""

from __future__ import annotations

import gzip
import json
import re
from functools import cache
from importlib.resources import files

from recviz.plots._over_time import EVERY_CHART, HEALTH, TIMELINE

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


@cache
def script(entry: str) -> str:
    """`ext/js/<entry>` and all that it imports as one ES module, with `CHARTS` and `TITLES`.

    The files are only joined, so their top-level names must differ.
    """
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        source = files("recviz._ext").joinpath("js").joinpath(name).read_text("utf-8")
        for needed in _IMPORT.findall(source):
            if needed not in sources:
                add(needed)
        sources[name] = _IMPORT.sub("", source)

    add(entry)
    titles = {"timeline": {name: own[0] for name, own in TIMELINE.items()}, "health": HEALTH}
    given = f"const [CHARTS, TITLES] = {json.dumps([EVERY_CHART, titles])};"
    return "\n".join([given, *sources.values()])


def style() -> str:
    return files("recviz._ext").joinpath("dashboard.css").read_text("utf-8")


@cache
def gzipped_plotly() -> bytes:
    source = files("plotly").joinpath("package_data").joinpath("plotly.min.js").read_bytes()
    return gzip.compress(source, compresslevel=4)
