"""The dashboard's script, style and plotly.js, and the HTML file that `ext/js/page.js` starts."""

from __future__ import annotations

import gzip
import json
import re
from base64 import b64encode
from collections.abc import Callable
from functools import cache, partial
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any
from uuid import uuid4

from recviz._names import VARIANT_LETTERS, clipped, moment
from recviz._storage import Place, write_whole
from recviz.count._summary import Summary
from recviz.view._charts import EVERY_CHART, HEALTH, TIMELINE
from recviz.view._frame import Frames, busiest_first

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


@cache
def script(entry: str) -> str:
    """`ext/js/<entry>` and all that it imports as one ES module, with what Python defines.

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
    titles = {"timeline": {name: chart[0] for name, chart in TIMELINE.items()}, "health": HEALTH}
    style = files("recviz._ext").joinpath("dashboard.css").read_text("utf-8")
    given = json.dumps([EVERY_CHART, titles, VARIANT_LETTERS, style])
    return "\n".join([f"const [CHARTS, TITLES, LETTERS, STYLE] = {given};", *sources.values()])


@cache
def gzipped_plotly() -> bytes:
    source = files("plotly").joinpath("package_data").joinpath("plotly.min.js").read_bytes()
    return gzip.compress(source, compresslevel=4)


_MOST_BYTES = 7_900_000
# The policy forbids every request.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; \
script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; img-src data: blob:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · recviz</title>
<link rel="icon" href="data:,">
<style>
:root {{ color-scheme: light dark; }}
main {{ max-width: 1200px; margin: 16px auto; font-family: system-ui, sans-serif; }}
main > h1 {{ margin: 0 14px 8px; font: 600 20px system-ui, sans-serif; overflow-wrap: anywhere; }}
main > h1 small {{ margin-left: 8px; font-size: 13px; font-weight: 400; opacity: 0.7; }}
</style>
<main><h1>{title} <small>{date}</small></h1>
<noscript>This page needs JavaScript.</noscript>{content}</main>
{scripts}</html>
"""
# Users' text is inside the frame, as base64.
_DASHBOARD = """<script type="text/plain" id="plotly">{plotly}</script>
<script type="text/plain" id="frame">{frame}</script>
<script type="module">{script}</script>
"""


def _page(title: str, date: str, content: str = "", scripts: str = "") -> bytes:
    text = _PAGE.format(
        title=escape(clipped(title, 200)), date=date, content=content, scripts=scripts
    )
    return text.encode(errors="replace")  # A title may come from a file name that is not UTF-8.


def _dashboard(frame: bytes, title: str, date: str) -> bytes:
    plotly, data = (b64encode(each).decode() for each in (gzipped_plotly(), frame))
    scripts = _DASHBOARD.format(plotly=plotly, frame=data, script=script("page.js"))
    return _page(title, date, scripts=scripts)


def _save(path: Place, page: bytes) -> None:
    if isinstance(path, Path) and path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file, such as {path / 'run.html'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, page, f".{uuid4().hex}.partial")


def write_page(path: Place, title: str, date: str, frame_within: Callable[[int], bytes]) -> None:
    room = (_MOST_BYTES - len(_dashboard(b"", title, date))) * 3 // 4
    _save(path, _dashboard(frame_within(room), title, date))


def write_figure(path: Place, title: str, figure: Any, html: str) -> None:
    drawn = figure.to_html(full_html=False, include_plotlyjs=True, config={"displaylogo": False})
    _save(path, _page(title, f"Written on {moment()}", drawn + html))


def write(summary: Summary, path: Place, title: str | None) -> None:
    date = f"Last step on {moment(summary.time)}" if summary.time else f"Exported on {moment()}"
    frame = partial(Frames().make, summary, {}, busiest_first(summary))
    write_page(path, str(title or path.stem), date, frame)
