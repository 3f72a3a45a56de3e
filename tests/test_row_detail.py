"""One row's history and neighbours."""

import pytest
import torch
from torch import nn, tensor

import recviz


def test_history_is_kept_for_the_hottest_and_the_watched_rows():
    model, fed = nn.Embedding(500, 4), (torch.rand(30, 200) ** 4 * 400).long()
    fed[10:, 0], fed[29, 1] = 499, 470
    start, drifts = model.weight.detach().clone(), []
    with recviz.track(
        model, {"embedding": {450: "cold"}}, watch={"embedding": [499, "cold"]}
    ) as tracker:
        for ids in fed:
            model(ids)
            model.weight.data[ids] += torch.rand(200, 4)
            drifts.append((model.weight.detach() - start).norm(dim=1))
    run = tracker.snapshot()
    for row, step, lookups, drift in run.history("embedding").rows():
        assert lookups == (fed[: step + 1] == row).sum()
        assert drift == pytest.approx(drifts[step][row].item(), rel=1e-5)
    marks = run.drift()["step"].to_list()
    assert (
        run.history("embedding", 0)["step"].to_list()
        == run.history("embedding", 499)["step"].to_list()
        == marks
    )
    assert set(run.history("embedding", "cold")["lookups"]) == {0}
    assert run.history("embedding", 470).select("step", "lookups").rows() == [(29, 1)]


def test_neighbours_are_the_touched_rows_of_highest_cosine():
    model = nn.Embedding(60, 4)
    tracker = recviz.track(model, {"embedding": [f"item {row}" for row in range(60)]})
    model(torch.arange(40))
    cosines = torch.cosine_similarity(model.weight[7], model.weight[:40]).detach()
    best = cosines.argsort(descending=True)[1:6]
    found = tracker.neighbours("embedding", "item 7", k=5)
    assert found.select("row", "label").rows() == [(row, f"item {row}") for row in best.tolist()]
    torch.testing.assert_close(tensor(found["similarity"].to_list()), cosines[best])
    tracker.detach()
    with pytest.raises(RuntimeError, match="detached"):
        tracker.neighbours("embedding", 7)


@pytest.mark.parametrize(
    ("row", "message"), [(9, "0 to 8"), ("tea", "no row has"), ("twin", r"rows \[0, 1\] share")]
)
def test_a_row_that_is_not_one(row, message):
    with pytest.raises(ValueError, match=message):
        recviz.track(
            nn.Embedding(9, 2), {"embedding": ["twin", "twin"]}, watch={"embedding": [row]}
        )
