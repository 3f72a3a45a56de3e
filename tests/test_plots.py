"""The figures and the static picture, against counts taken by plain loops."""

import base64
import io
import subprocess
import sys

import numpy as np
import pytest
import simulated
import torch
from PIL import Image, ImageFont
from shell import notebook  # noqa: F401 (a fixture)
from torch import nn

import recviz


def replay(batches, rows, name="item", **options):
    model = nn.ModuleDict({name: nn.Embedding(rows, 2)})
    with recviz.track(model, **options) as tracker:
        for ids in batches:
            model[name](torch.as_tensor(ids))
            tracker.step()
    return tracker.snapshot()


@pytest.fixture
def picture(notebook):  # noqa: F811
    """Gives the pixels of the static picture that a notebook keeps of a Run."""

    def pixels(run):
        recviz.show(run)
        output = notebook.outputs[-1]
        image = Image.open(io.BytesIO(base64.b64decode(output["data"]["image/png"])))
        assert (image.format, image.width) == ("PNG", 2 * output["metadata"]["image/png"]["width"])
        return np.asarray(image.convert("RGB"))

    return pixels


def test_every_heatmap_cell_holds_the_lookups_of_its_range():
    batches = np.random.default_rng(0).zipf(1.3, (301, 20)) % 1003
    trace = replay(batches, 1003).plot.heatmap().data[0]
    cells = trace.customdata.reshape(-1, 5)
    assert cells[:, 0].sum() == batches.size
    for lookups, first_row, last_row, first_step, last_step in cells:
        ids = batches[first_step : last_step + 1]
        assert lookups == ((first_row <= ids) & (ids <= last_row)).sum()
    assert np.array_equal(np.isnan(trace.z).ravel(), cells[:, 0] == 0)


@pytest.mark.parametrize("order", ["row", "popularity"])
def test_even_traffic_has_one_colour_though_cells_differ_in_size(order):
    trace = replay([np.arange(131)] * 131, 131).plot.heatmap(order=order).data[0]
    assert len(np.unique(trace.customdata[..., 0])) > 1
    assert np.allclose(trace.z, 0, atol=0.05)


def test_popularity_order_puts_the_hottest_row_first():
    trace = replay([[7, 7, 7, 2], [7, 2, 9]], 10).plot.heatmap(order="popularity").data[0]
    assert trace.customdata[..., 0].tolist() == [[3, 1], [1, 1], [0, 1]]
    assert trace.customdata[:, 0, 1].tolist() == [1, 2, 3]


def test_an_estimate_says_so():
    run = replay(np.random.default_rng(0).integers(0, 100, (40, 50_000)), 100)
    exact, sampled = run.plot.heatmap(), run.plot.heatmap(order="popularity")
    assert "sample" in sampled.layout.title.text and list(sampled.data[0].meta) == ["≈"]
    assert "sample" not in exact.layout.title.text and list(exact.data[0].meta) == [""]


def test_strides_figure():
    bag = nn.EmbeddingBag(9, 2)
    with recviz.track(bag) as tracker:
        bag(torch.tensor([1, 2, 1, 2, 3]), torch.tensor([0, 2, 4, 5]))
    strides, distinct, lengths, empty = tracker.snapshot().plot.strides().data
    assert (strides.x, distinct.x, empty.x) == ((4,), (3,), (0.25,))
    assert dict(zip(lengths.x, (c[0] for c in lengths.customdata), strict=True)) == {
        0: 1,
        1: 1,
        2: 2,
    }


def test_drift_figure_ends_at_the_weight_difference(picture):
    model = nn.ModuleDict({"a": nn.Embedding(5, 2), "b": nn.Embedding(5, 2)})
    with recviz.track(model) as tracker:
        for table in model.values():
            table(torch.arange(5))
        model["a"].weight.data += torch.arange(5.0)[:, None] * torch.tensor([3.0, 4.0])
        model["b"].weight.data[0] = float("inf")
    run = tracker.snapshot()
    ends = {trace.name: trace.y[-1] for trace in run.plot.drift("a").data}
    assert (ends["median"], ends["max"]) == pytest.approx((10, 20))
    both = run.plot.drift()
    assert {trace.name for trace in both.data} == {"a", "b"}
    assert "not finite" in both.layout.title.text
    assert picture(run).std() > 0


def test_an_exact_maximum_is_not_joined_to_sampled_ones():
    model = nn.Embedding(20_000, 2)
    with recviz.track(model) as tracker:
        for _ in range(3):
            model(torch.arange(20_000))
            model.weight.data += torch.tensor([3.0, 4.0])
    median, *_, top = tracker.snapshot().plot.drift().data
    assert median.y == pytest.approx((5, 10, 15)) and median.text == ("≈", "≈", "")
    assert top.y == pytest.approx((5, 10, None, 15))


def test_bad_arguments_name_the_choices():
    run = recviz.track(nn.ModuleDict({"a": nn.Embedding(5, 2), "b": nn.Embedding(5, 2)})).snapshot()
    with pytest.raises(ValueError, match="'a', 'b'"):
        run.plot.heatmap()
    with pytest.raises(ValueError, match="'popularity'"):
        run.plot.heatmap("a", order="hot")
    with pytest.raises(KeyError, match="No table is named 'c'"):
        run.plot.drift("c")


def test_figures_before_the_first_step_say_so():
    plot = replay([], 5).plot
    for figure in (plot.heatmap(), plot.heatmap(order="popularity"), plot.strides(), plot.drift()):
        assert "<sup>No " in figure.layout.title.text


def test_names_stay_text():
    plot = replay([[1]], 5, name="<a href=x>%{x}$y$</script>").plot
    escaped = "&lt;a href=x&gt;&#37;{x}&#36;y&#36;&lt;/script&gt;"
    assert escaped in plot.heatmap().layout.title.text
    assert escaped in plot.drift().layout.title.text
    assert {name for trace in plot.strides().data for name in trace.y} == {escaped}


def test_the_picture_shows_where_the_lookups_were(picture):
    runs = [replay([[row] * 10 + [5]], 10, name="café 表") for row in (0, 4, 9)]
    hottest = np.array([(picture(run) == (253, 231, 37)).all(axis=-1) for run in runs])
    # The colour bars and the heatmap by popularity are the same in all three.
    first, middle, last = (np.nonzero(own & ~hottest.all(axis=0))[0] for own in hottest)
    assert first.max() < middle.min() and middle.max() < last.min()


def test_the_picture_names_a_row_that_its_font_cannot_and_says_when_it_is_from(picture, tmp_path):
    def drawn(label, time=1_700_000_000):
        replay([[3]], 10, labels={"item": {3: label}}).save(folder := tmp_path / "run")
        simulated.edit(folder, time=time)
        return hash(picture(recviz.load(folder)).tobytes())

    # No font has the last code point for private use.
    assert drawn("\U0010fffd") == drawn("a \U0010fffd 12") == drawn("row 3") != drawn("Tokyo")
    try:
        ImageFont.truetype("DejaVuSans.ttf")
        assert len({drawn("Москва"), drawn("Одесса"), drawn("Łódź"), drawn("row 3")}) == 4
    except OSError:  # A label is drawn whole or not at all.
        assert drawn("Łódź") != drawn("...odz")
    assert drawn("Tokyo") != drawn("Tokyo", 1_700_000_001)


def test_drawing_needs_no_torch(tmp_path):
    replay([[1, 2], [2]], 5).save(tmp_path)
    script = """
import sys, recviz
plot = recviz.load(sys.argv[1]).plot
plot.heatmap(), plot.strides(), plot.drift(), plot.cache(), plot.map()
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 0
