"""`masked` on every kind of table, and with `save_pruned` on two ranks."""

import signal
from functools import partial

import pytest
import ranks
import switches
import torch
import zoo

import recviz
from recviz.deploy import load_pruned, masked, save_pruned, shrink


def planned(case, keep=0.25):
    with recviz.track(case.model) as tracker:
        for batch in zoo.batches(3):
            case.step(batch)
    return tracker.snapshot().prune_plan(keep)


def bits(weights):
    return {name: weight.view(torch.uint8).tolist() for name, weight in weights.items()}


def check_masks_and_restores(case, plan):
    before = case.weights()
    wanted = {name: torch.zeros_like(weight) for name, weight in before.items()}
    for name in wanted:
        rows = plan.kept(name).to_list()
        wanted[name][rows] = before[name][rows]
    with masked(case.model, plan):
        assert bits(case.weights()) == bits(wanted) != bits(before)
    assert bits(case.weights()) == bits(before)
    return wanted


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("name", zoo.TRAINED)
def test_zeroes_the_pruned_rows_and_restores_them(name):
    case = zoo.build(name)
    check_masks_and_restores(case, planned(case))


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["bag", "fused", "sharded-ebc-column"])
def test_restores_after_an_exception_even_what_was_trained(name, error):
    case = zoo.build(name)
    plan, before = planned(case), bits(case.weights())
    with pytest.raises(error), masked(case.model, plan):
        case.step(zoo.batches(1)[0])
        raise error
    assert bits(case.weights()) == before


@pytest.mark.parametrize("method", ["masked_fill_", "copy_"])
def test_ctrl_c_while_masking_or_restoring_loses_nothing(method, monkeypatch):
    case = zoo.build("bag")
    plan = planned(case)
    case.model.sparse["item"].weight.data[-2:] = torch.tensor([[torch.nan], [-0.0]])
    before, real = bits(case.weights()), getattr(torch.Tensor, method)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(torch.Tensor, method, interrupted)
    with pytest.raises(KeyboardInterrupt), masked(case.model, plan):
        pass
    assert bits(case.weights()) == before


def test_a_quantized_table_is_masked_too():
    case = zoo.build("quantized-ebc")
    plan = planned(case, 1)
    dropped = {
        f: [[(plan.kept(table)[0] + 1) % 40]] for table, fed in case.tables.items() for f in fed
    }
    batch = zoo.kjt({**dropped, "seen": [[59]]})
    before = case.model.sparse(batch).values()
    with masked(case.model, plan):
        assert before.any() and not case.model.sparse(batch).values().any()
    assert torch.equal(case.model.sparse(batch).values(), before)


def test_refuses_a_plan_for_another_model_before_changing_anything():
    case = zoo.build("bag")
    plan = planned(case)
    case.model.sparse["tag"] = torch.nn.EmbeddingBag(71, zoo.DIM)
    before = bits(case.weights())
    with pytest.raises(ValueError, match=r"70 rows of 'sparse.tag'.*71"), masked(case.model, plan):
        pass
    with pytest.raises(TypeError, match="prune_plan"), masked(case.model, {"tag": 3}):
        pass
    assert bits(case.weights()) == before
    with pytest.raises(ValueError, match="meta"), masked(zoo.build("bag").model.to("meta"), plan):
        pass


def check_sharding(how, plan, folder):
    case = zoo.sharded(zoo.ebc, how)
    wanted = check_masks_and_restores(case, plan)
    save_pruned(case.model, plan, folder / how)
    served = shrink(zoo.ebc().model, plan.num_rows_post_pruning, "fp16")
    load_pruned(served, folder / how)
    reference = zoo.ebc().model
    reference.load_state_dict({f"{name}.weight": w for name, w in wanted.items()}, strict=False)
    batch = zoo.kjt({f: [[i % rows] for i in range(60)] for f, rows in zoo.LIMITS.items()})
    return torch.equal(served.sparse(batch).values(), reference.sparse(batch).values().half())


SHARDINGS = ("table", "column", "row", "data")


def on_each_rank(plan, folder):
    case = zoo.sharded(zoo.ebc, "row")
    with recviz.track(case.model, log_dir=folder / "log") as tracker:
        for batch in zoo.batches(3):
            case.step(batch)
    with pytest.raises(ValueError, match=r"lacks rank.*log_dir"):
        tracker.snapshot().prune_plan(0.5)
    switches.pass_small_blocks(pytest.MonkeyPatch())
    checks = {how: partial(check_sharding, how, plan, folder) for how in SHARDINGS}
    return ranks.each({**checks, "errors": partial(errors_reach_both, case.model, plan, folder)})


def errors_reach_both(model, plan, folder):
    def fail(*args):
        raise OSError("out of order")

    for victim, target in [(0, "os.fsync"), (1, "torch.Tensor.index_select")]:
        with pytest.MonkeyPatch.context() as patch:
            if torch.distributed.get_rank() == victim:
                patch.setattr(target, fail)
            with pytest.raises((OSError, RuntimeError), match="out of order"):
                save_pruned(model, plan, folder / "failed")
    return (folder / "failed").exists()


def test_planning_masking_and_saving_on_two_ranks(tmp_path):
    plan = planned(zoo.build("ebc"), {"user": 9, "item": 0.5})
    results = ranks.run(on_each_rank, plan, tmp_path)
    for how in SHARDINGS:
        assert ranks.outcome(results, how) == [True, True]
    assert ranks.outcome(results, "errors") == [False, False]
    # Each rank was fed the batches that the plan was made from.
    merged = recviz.load(tmp_path / "log").prune_plan({"user": 9, "item": 0.5})
    assert all(merged.kept(table).equals(plan.kept(table)) for table in zoo.ROWS)
