"""`recviz report`, `profile` and `diff`. Each returns its exit status."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from dataclasses import replace
from math import isfinite
from typing import TYPE_CHECKING, Any

import recviz
from recviz._names import kinds_named, printable

if TYPE_CHECKING:
    import polars as pl


def _records(frame: pl.DataFrame) -> list[dict[str, Any]]:
    """JSON has no NaN or infinity, so those go as text."""
    return [
        {k: str(v) if isinstance(v, float) and not isfinite(v) else v for k, v in line.items()}
        for line in frame.to_dicts()
    ]


def _write_page(shown: recviz.Run | recviz.Changes, path: str | None) -> None:
    if path is not None:
        shown.to_html(path)
        print(f"Wrote {path}", file=sys.stderr)


def _reported(run: recviz.Run, options: Namespace, **more: pl.DataFrame) -> int:
    from recviz.analysis._run import read_baseline
    from recviz.analysis._text import as_text

    muted = (*run._summary.muted, *kinds_named(options.mute))
    good = None if options.baseline is None else read_baseline(options.baseline)
    summary = run._summary = replace(run._summary, muted=muted, baseline=good)
    findings, ranks = run.findings(), run.ranks()
    _write_page(run, options.html)
    if options.json:
        frames = {"tables": run.tables(), "findings": findings, "ranks": ranks, **more}
        records = {name: _records(frame) for name, frame in frames.items()}
        print(json.dumps({"steps": run.steps, **records, "notes": run.notes}, indent=2))
    else:
        print(as_text("Run", summary, every_finding=True))
    if options.fail_on is None:
        return 0
    causes = []
    if grave := sum(severity in ("error", options.fail_on) for severity in findings["severity"]):
        causes.append(f"findings that are as grave as {options.fail_on}: {grave:,}")
    # A job that broke off, or never stepped, has no findings for want of data.
    if troubled := sorted({"failed", "stale", "missing"} & set(ranks["status"])):
        causes.append(f"ranks that are {' or '.join(troubled)}")
    if not run.steps:
        causes.append("no step was recorded")
    if causes:
        print(f"recviz: failing, for {'; '.join(causes)}.", file=sys.stderr)
    return int(bool(causes))


def report(options: Namespace) -> int:
    return _reported(recviz.load(options.path), options)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _list_separator(given: list[str], features: list[str]) -> str | dict[str, str] | None:
    own = dict(text.split("=", 1) for text in given if "=" in text[1:])
    shared = next((text for text in reversed(given) if "=" not in text[1:]), None)
    return shared if not own else own if shared is None else dict.fromkeys(features, shared) | own


def profile(options: Namespace) -> int:
    from recviz._storage import place
    from recviz.analysis._text import aligned
    from recviz.store._folder import check_free

    if options.out is not None:
        check_free(place(options.out))
    pairs = [name.partition("=") for name in _names(options.features)]
    features = {feature.strip(): (table or feature).strip() for feature, _, table in pairs}
    run = recviz.profile(
        options.files,
        features,
        options.time,
        options.batch_size,
        memory=options.memory,
        separator="\t" if options.separator in ("\\t", "tab") else options.separator,
        columns=options.columns and _names(options.columns),
        list_separator=_list_separator(options.list_separator or [], list(features)),
        time_format=options.time_format,
        mute=options.mute,
    )
    if options.out is not None:
        run.save(options.out)
        print(f"Saved the run in {options.out}", file=sys.stderr)
    status = _reported(run, options, sizing=(sizing := run.sizing()))
    if not options.json:
        columns = sizing.select("table", "rows_90", "rows_99", "expected_touched", "exact").rows()
        grid = [
            (name, *(f"{'' if exact else '~'}{n:,}" for n in figures))
            for name, *figures, exact in columns
        ]
        header = ("table", "rows for 90%", "rows for 99%", "ids to expect, at least")
        print("", *aligned([header, *grid]), sep="\n")
    return status


def _labels(options: Namespace) -> tuple[dict[str, pl.DataFrame], list[str]]:
    """With notes of the lines that were left out."""
    import polars as pl

    from recviz.offline._log import open_log, unreadable

    if len(columns := _names(options.label_columns)) != 2:
        raise ValueError("--label-columns takes two names: that of the rows, and of their labels.")
    labels, notes = {}, list[str]()
    for table, _, path in (text.partition("=") for text in options.labels):
        if not path:
            raise ValueError(f"--labels takes TABLE=FILE, not {table!r}.")
        log = open_log(path, columns, None, None, None, "")
        try:
            lines = log.lines.select(row=columns[0], label=columns[1])
            labels[table] = lines.drop_nulls("row").collect()
        except pl.exceptions.PolarsError as error:
            raise unreadable(path, error) from None
        notes += log.notes
    return labels, notes


def _listed(table: str, rows: pl.DataFrame) -> list[str]:
    from recviz.analysis._text import aligned

    grid: list[tuple[str, ...]] = [
        (f"row of {table}", "drift", "cosine", "norm before", "norm after")
    ]
    grid += [(f"{row}", *(f"{n:.3g}" for n in figures)) for row, *figures, _ in rows.rows()]
    labels = ["label" * rows["label"].is_not_null().any(), *rows["label"].fill_null("")]
    return [
        printable(f"{line}  {label}".rstrip())
        for line, label in zip(aligned(grid), labels, strict=True)
    ]


def diff(options: Namespace) -> int:
    if (options.rows or 0) < 0:
        raise ValueError(f"--rows is a number of rows, and cannot be {options.rows}.")
    labels, notes = _labels(options)
    changes = recviz.diff(
        *(options.before, options.after, labels or None),
        tables=options.tables and _names(options.tables),
        allow_pickle=options.allow_pickle,
        memory=options.memory,
    )
    _write_page(changes, options.html)
    tables = changes.tables()
    names = tables.filter(tables["changed"] > 0)["table"] if options.rows else ()
    moved = {name: changes.rows(name, options.rows) for name in names}
    if options.json:
        content = {"tables": _records(tables), "notes": [*changes.notes, *notes]}
        rows = {"rows": {name: _records(own) for name, own in moved.items()}}
        print(json.dumps(content | (rows if options.rows else {}), indent=2))
        return 0
    print(changes, *(printable(f"Note: {note}") for note in notes), sep="\n")
    for name, own in moved.items():
        print("", *_listed(name, own), sep="\n")
    return 0
