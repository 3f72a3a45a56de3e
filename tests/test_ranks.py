"""Two-rank torchrun jobs, merged, against a plain count over both ranks' inputs."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import ranks_job
import simulated
import switches
import torch
import zoo
from polars.testing import assert_frame_equal
from test_diff import assert_matches

import recviz


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*launch, ranks_job.__file__, folder],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, (
        "\n".join(line for line in done.stderr.splitlines() if "[rank" in line)[-3000:]
        or done.stderr
    )
    return folder


def oracles(job, name):
    return [json.loads(Path(job, f"{name}.{rank}.json").read_text()) for rank in range(2)]


def steps_of_rows(oracles, table):
    merged = {}
    for oracle in oracles:
        for row, steps in oracle["steps_of_rows"][table].items():
            merged.setdefault(int(row), []).extend(steps)
    return dict(sorted(merged.items()))


@pytest.mark.parametrize("name", ranks_job.CASES)
def test_merged_ranks_equal_the_oracles(name, job, tmp_path):
    run, both = recviz.load(job / name), oracles(job, name)
    assert (run.steps, run.notes) == (ranks_job.STEPS, ())
    assert run.ranks().select("rank", "status").rows() == [(0, "finished"), (1, "finished")]
    assert run.tables()["exact"].all() and run.rows("item").filter(label="zero").height <= 1
    manifest, saved = simulated.saved(run)
    replicated = {facts["name"]: facts["replicated"] for facts in manifest["tables"]}
    assert set(replicated.values()) == {name.startswith("ddp") or name.endswith("data")}
    for table in both[0]["steps_of_rows"]:
        rows = steps_of_rows(both, table)
        wanted = [(row, len(steps), min(steps), max(steps)) for row, steps in rows.items()]
        assert run.rows(table).select("row", "count", "first_step", "last_step").rows() == wanted
        weights = [torch.tensor(each[table]) for each in both[0]["weights"]]
        zoo.assert_drift(run, table, weights[0], weights[-1])

        norms = weights[-1][list(rows)].norm(dim=1)
        np.testing.assert_allclose(run.rows(table)["norm"], norms, rtol=1e-5)
        health = run.health().filter(table=table).row(-1, named=True)
        assert health["step"] == ranks_job.STEPS - 1 and health["update_ratio"] > 0
        assert health["norm_p50"] == pytest.approx(norms.median().item(), rel=0.2)
        assert (health["effective_rank"] is None) == name.endswith("column")

        lines = run.timeline().filter(table=table).fill_null(0)
        new = lines.group_by("first_step").agg(
            pl.col("lookups").sum(), new=(pl.col("lookups") * pl.col("new_row_share")).sum()
        )
        for step, lookups, on_new in new.rows():
            assert lookups == sum(steps.count(step) for steps in rows.values())
            wanted = sum(s.count(step) for s in rows.values() if min(s) == step)
            assert round(on_new) == (0 if "managed" in name else wanted)

        history = run.drift().filter(table=table)
        assert history["step"].to_list() == [0, 1, 3, 7, 15, 31, 33] and history["exact"].all()
        for step, *quantiles in history.select("step", "p50", "p90", "p99", "max").rows():
            moved = (weights[step + 1] - weights[0]).norm(dim=1)[
                [r for r, s in rows.items() if min(s) <= step]
            ]
            np.testing.assert_allclose(
                quantiles, np.quantile(moved.numpy(), [0.5, 0.9, 0.99, 1]), rtol=1e-4, atol=1e-6
            )
        assert run.history(table).height > 10
        for row, step, lookups in run.history(table).select("row", "step", "lookups").rows():
            assert lookups == sum(s <= step for s in rows[row])

        cells = Counter((row, step) for row, steps in rows.items() for step in steps)
        heat = run.plot.heatmap(table).data[0].customdata.reshape(-1, 5).tolist()
        assert {(row, step): n for n, row, _, step, _ in heat if n} == cells
        assert set(saved["trace"].filter(table=table).select("row", "step").rows()) == set(cells)
        ranked = run.plot.heatmap(table, order="popularity").data[0].customdata
        assert ranked[..., 0].sum() == cells.total()
        vectors = saved["vectors"].filter(table=table)
        assert vectors.select("row", "column").rows() == list(product(rows, range(zoo.DIM)))
        np.testing.assert_allclose(vectors["now"], weights[-1][list(rows)].flatten())

        for shard in run.shards().filter(table=table).iter_rows(named=True):
            seen = steps_of_rows([both[shard["rank"]]], table) if replicated[table] else rows
            own = [s for row, s in seen.items() if 0 <= row - shard["first_row"] < shard["rows"]]
            assert (shard["lookups"], shard["touched"]) == (len(zoo.flat(own)), len(own))

    if not name.startswith("ddp"):
        strides = [
            (f, rank, ranks_job.size(name, rank), ranks_job.STEPS)
            for f in sorted(zoo.LIMITS)
            for rank in range(2)
        ]
        assert run.strides().rows() == strides
        bags = zoo.flat(batch["seen"] for rank in range(2) for batch in ranks_job.fed(name, rank))
        assert dict(
            run.lengths().filter(feature="seen").select("length", "bags").rows()
        ) == Counter(map(len, bags))
    run.save(tmp_path)
    again = recviz.load(tmp_path)
    assert again.rows("item").equals(run.rows("item")) and again.shards().equals(run.shards())


@pytest.mark.parametrize(
    ("how", "shards"),
    [
        ("table", [(0, 1, 0, 60, 0, 8)]),
        ("column", [(0, 0, 0, 60, 0, 4), (1, 1, 0, 60, 4, 4)]),
        ("row", [(0, 0, 0, 30, 0, 8), (1, 1, 30, 30, 0, 8)]),
        ("data", [(0, 0, 0, 60, 0, 8), (0, 1, 0, 60, 0, 8)]),
    ],
)
def test_shards_and_a_missing_rank(how, shards, job, tmp_path):
    name, item = f"sharded-ebc-{how}", "sparse.embedding_bags.item"
    found = recviz.load(job / name).shards().filter(table=item)
    assert found.drop("table", "lookups", "touched").rows() == shards

    shutil.copytree(job / name, tmp_path / name, ignore=shutil.ignore_patterns("rank-00001"))
    run = recviz.load(tmp_path / name)
    assert run.ranks()["status"].to_list() == ["finished", "missing"]
    assert run.notes[0].startswith("Rank 1: missing")
    exact = {"table": [True, False, True], "column": [True] * 3}.get(how, [False] * 3)
    alone = oracles(job, name)[0]["alone"]
    assert run.tables()["exact"].to_list() == exact == alone["exact"]
    assert "rank 0 of 2 alone" in alone["notes"][0]
    if how == "column":  # Half of the columns say nothing about a row's drift.
        assert run.rows(item)["drift"].null_count() == run.rows(item).height > 0
        assert run.drift().height == alone["drifts"] == 0
    if how != "column":
        with pytest.raises(ValueError, match="exact"):
            run.prune_plan(0.5)


@pytest.mark.parametrize("name", ranks_job.CASES)
def test_the_summaries_say_what_the_rows_do(name, job, monkeypatch):
    whole = recviz.load(job / name)
    switches.take_every_log_for_large(monkeypatch)
    loads = switches.note_calls(monkeypatch, "load")
    run = recviz.load(job / name)
    for frame in (
        "tables",
        "features",
        "shards",
        "ranks",
        "drift",
        "findings",
        "timeline",
        "health",
    ):
        assert_frame_equal(getattr(run, frame)(), getattr(whole, frame)())
    for table, order in product(run.tables()["table"], ("row", "popularity")):
        mine, theirs = (each.plot.heatmap(table, order=order).data[0] for each in (run, whole))
        np.testing.assert_array_equal(mine.customdata, theirs.customdata)
    assert not loads
    for table in run.tables()["table"]:
        assert_frame_equal(run.rows(table), whole.rows(table))
    assert len(loads) == 2


@pytest.mark.parametrize("name", ranks_job.CHECKPOINTED)
def test_distributed_checkpoints_are_compared_across_their_shards(name, job, monkeypatch):
    switches.compare_in_small_chunks(monkeypatch)
    changes = recviz.diff(job / "before" / name, job / "after" / name, allow_pickle=True)
    first, *_, last = oracles(job, name)[0]["weights"]
    for table in first:
        assert_matches(changes, table, torch.tensor(first[table]), torch.tensor(last[table]))


def test_one_ranks_folder_says_that_it_is_alone(job):
    (folder,) = (job / "ddp").glob("*/rank-00001")
    (note,) = recviz.load(folder).notes
    assert note.startswith("This is rank 1 of 2 alone")


def test_a_rank_that_stopped_writing_is_stale(job, tmp_path):
    only_rows = shutil.ignore_patterns("summary-*")
    shutil.copytree(job / "sharded-ebc-row", tmp_path, ignore=only_rows, dirs_exist_ok=True)
    (path,) = tmp_path.glob("*/rank-00001/run.json")
    manifest = json.loads(path.read_text())
    manifest["ranks"][0]["status"], manifest["steps"] = "running", 30
    for age, status in [(0, "running"), (3600, "stale")]:
        manifest["part"] |= {
            "machine": "another",
            "written": path.stat().st_mtime - age,
            "interval": 200,
        }
        simulated.put_manifest(path.parent, manifest)
        run = recviz.load(tmp_path)
        assert run.ranks()["status"].to_list() == ["finished", status]
        assert not run.tables()["exact"].any() and "different steps" in run.notes[-1]
    assert run.notes[0].startswith("Rank 1: stale")


@pytest.mark.parametrize("how", ["table", "row", "column"])
def test_out_of_range_ids_from_another_rank(how, job):
    run = recviz.load(job / f"strays-{how}")
    assert run.tables().select("lookups", "out_of_range").row(0) == (2, 2)
    strays = [
        (feature["name"], feature["rank"], stray["count"], stray["examples"])
        for feature in simulated.saved(run).manifest["features"]
        for stray in feature["strays"]
    ]
    assert strays == [("uid", 1, 2, [999_999, 41])]
    assert [len(list(a.iterdir())) for a in (job / f"strays-{how}").iterdir()] == [2] * (
        1 + (how == "table")
    )


def test_findings_over_ranks(job):
    # Low ids are the popular ones, so the first row shard does about 70% of the lookups.
    assert "imbalance" in recviz.load(job / "sharded-ebc-row").findings()["kind"]
    for name in ("sharded-ebc-column", "sharded-ebc-data", "ddp"):
        assert set(recviz.load(job / name).findings()["kind"]) <= {"collapse"}
    (finding,) = recviz.load(job / "skewed").findings().filter(kind="imbalance").rows(named=True)
    assert (finding["table"], finding["value"]) == ("sparse.embedding_bags.item", (2 * 100 + 4) / 8)
    assert finding["message"].startswith("Rank 1 does 204 lookups a step and the others 8")
