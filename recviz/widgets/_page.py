"""The dashboard as one HTML file. `ext/js/page.js` starts it."""

from __future__ import annotations

from base64 import b64encode
from pathlib import Path
from uuid import uuid4

from recviz._atomic import write_whole
from recviz.run._record import Record
from recviz.widgets import _assets
from recviz.widgets._frame import Frames, busiest_first
from recviz.widgets._source import Fixed

_MOST_BYTES = 7_900_000
# The policy forbids every request. Users' text is only ever inside the frame, as base64.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; \
script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'; img-src data: blob:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>recviz</title>
<link rel="icon" href="data:,">
<style>
:root {{ color-scheme: light dark; }}
main {{ max-width: 1200px; margin: 16px auto; }}
{style}</style>
<main><noscript>This dashboard needs JavaScript.</noscript></main>
<script type="text/plain" id="plotly">{plotly}</script>
<script type="text/plain" id="frame">{frame}</script>
<script type="module">{script}</script>
</html>
"""


def _page(frame: bytes) -> bytes:
    return _PAGE.format(
        style=_assets.style(),
        plotly=b64encode(_assets.gzipped_plotly()).decode(),
        frame=b64encode(frame).decode(),
        script=_assets.script("page.js"),
    ).encode()


def write(record: Record, path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give a file, such as {path / 'run.html'}.")
    room = (_MOST_BYTES - len(_page(b""))) * 3 // 4
    summary = record.summary
    page = _page(Frames().make(Fixed(record), summary, (), busiest_first(summary), room))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, page, f".{uuid4().hex}.partial")
