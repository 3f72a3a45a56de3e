"""to_kjt, against the frame's own Python values."""

import random

import polars as pl
import pytest
import torch

from recviz.sparse import to_kjt

pytestmark = pytest.mark.filterwarnings("error")

INTEGERS = [pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64]


def check(frame, features=None):
    features = frame.columns if features is None else features
    cells = [cell for name in features for cell in frame[name].to_list()]
    bags = [[i for i in (c if isinstance(c, list) else [c]) if i is not None] for c in cells]
    kjt = to_kjt(frame, features)
    assert kjt.keys() == features
    assert kjt.stride() == frame.height
    assert not kjt.variable_stride_per_key()
    assert kjt.lengths().tolist() == [len(bag) for bag in bags]
    assert kjt.values().tolist() == [i for bag in bags for i in bag]
    assert kjt.length_per_key() == kjt.lengths().view(len(features), frame.height).sum(1).tolist()
    assert (kjt.values().dtype, kjt.lengths().dtype) == (torch.int64, torch.int32)


def random_frame(rng, height, dtype):
    def maybe(value):
        return None if rng.random() < 0.2 else value

    def ids(count):
        return [maybe(rng.randrange(100)) for _ in range(count)]

    return pl.DataFrame(
        {
            "one": ids(height),
            "list": [maybe(ids(rng.randrange(4))) for _ in range(height)],
            "array": [maybe(ids(3)) for _ in range(height)],
        },
        schema={"one": dtype, "list": pl.List(dtype), "array": pl.Array(dtype, 3)},
    )


def test_a_small_frame():
    frame = pl.DataFrame({"user": [7, None, 9], "seen": [[1, None, 2], [], None], "y": [0.5] * 3})
    kjt = to_kjt(frame, ["seen", "user"])
    assert kjt.keys() == ["seen", "user"]
    assert kjt.values().tolist() == [1, 2, 7, 9]
    assert kjt.lengths().tolist() == [2, 0, 0, 1, 0, 1]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_whole_sliced_chunked_and_gathered_frames(dtype):
    rng = random.Random(str(dtype))
    parts = [random_frame(rng, height, dtype) for height in (17, 1, 30)]
    chunked = pl.concat([parts[0].slice(3), parts[1], parts[2].slice(2, 20)], rechunk=False)
    assert chunked.n_chunks() > 1
    for frame in (*parts, chunked, chunked.slice(10, 12), chunked[[5, 5, 30, 0]], chunked.clear()):
        check(frame)
    for batch in chunked.iter_slices(4):
        check(batch, ["array", "one", "list"])


def test_a_masked_cell_is_empty_whatever_lies_under_it():
    frame = pl.DataFrame({"list": [[1, 2], [3, 4], [5, 6]]})
    frame = frame.with_columns(array=pl.col("list").list.to_array(2))
    masked = frame.select(
        pl.when(pl.int_range(3) != 1).then(pl.col(name)).alias(name) for name in frame.columns
    )
    assert to_kjt(masked, ["list", "array"]).values().tolist() == [1, 2, 5, 6] * 2
    check(masked)


def test_columns_without_any_id():
    check(pl.DataFrame({"nulls": [None, None], "empty": [[], []], "inside": [[None], None]}))


def test_no_features_keeps_the_batch_size():
    check(pl.DataFrame({"a": [1, 2, 3]}), [])


def test_ids_keep_all_their_bits():
    check(pl.DataFrame({"a": [2**63 - 1, None, -(2**63)], "b": [[2**53 + 1, None], [], [-1]]}))
    check(pl.DataFrame({"a": [2**63 - 1, None]}, schema={"a": pl.UInt64}))


def test_names_are_not_patterns():
    check(pl.DataFrame({"^a.*$": [[1], [2, None]], "*": [3, 4], "ab": [5, 6]}), ["^a.*$", "*"])


def test_writing_to_the_batch_leaves_the_frame_alone():
    frame = pl.DataFrame({"a": [1, 2]})
    to_kjt(frame, ["a"]).values().zero_()
    assert frame["a"].to_list() == [1, 2]


@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        (pl.Series([1.0]), TypeError, "'a' is Float64.*cast them"),
        (pl.Series([[1.0]]), TypeError, r"'a' is List\(Float64\).*cast them"),
        (pl.Series([True]), TypeError, "'a' is Boolean.*cast them"),
        (pl.Series(["x"]), TypeError, "'a' is String.*row number"),
        (pl.Series(["x"], dtype=pl.Categorical), TypeError, "'a' is Categorical.*row number"),
        (pl.Series([[[1]]]), TypeError, "Flatten"),
        (pl.Series([2**63], dtype=pl.UInt64), ValueError, "'a'.*int64.*modulo"),
        (pl.Series([[2**63]], dtype=pl.List(pl.UInt64)), ValueError, "'a'.*int64.*modulo"),
    ],
)
def test_a_column_that_cannot_be_ids(column, error, message):
    with pytest.raises(error, match=message):
        to_kjt(pl.DataFrame({"a": column}), ["a"])


def test_wrong_arguments():
    frame = pl.DataFrame({"user": [1], "item": [2]})
    with pytest.raises(ValueError, match=r"no column 'usr'\. Did you mean 'user'"):
        to_kjt(frame, ["usr"])
    with pytest.raises(ValueError, match="repeats 'user'"):
        to_kjt(frame, ["user", "item", "user"])
    with pytest.raises(TypeError, match=r"\['user'\]"):
        to_kjt(frame, "user")
    with pytest.raises(TypeError, match=r"not polars\.LazyFrame.*collect"):
        to_kjt(frame.lazy(), ["user"])
