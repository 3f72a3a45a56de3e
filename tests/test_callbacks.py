"""`Tracker.metrics`, and the callbacks under real trainers, by their TensorBoard event files."""

import re
from collections import Counter

import lightning
import pytest
import torch
import transformers
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as Tables,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
IDS = (torch.rand(64, 4, generator=torch.Generator().manual_seed(0)) ** 3 * 100).long()


def events(folder, tag):
    found = []
    for path in sorted(folder.rglob("events.out.*")):
        read = EventAccumulator(str(path)).Reload()
        found += [
            (e.step, e.value) for e in (read.Scalars(tag) if tag in read.Tags()["scalars"] else ())
        ]
    return found


def test_metrics_are_flat_current_and_fit_any_logger(tmp_path):
    model = nn.ModuleDict({"item [new]": nn.Embedding(100, 4)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recviz.track(model) as tracker, SummaryWriter(tmp_path) as writer:
        assert set(tracker.metrics().values()) == {0}
        for step, ids in enumerate(IDS):
            model["item [new]"](ids).sum().backward()
            optimizer.step()
            for name, value in (metrics := tracker.metrics()).items():
                assert type(value) is float and re.fullmatch(r"[\w.\- /]+", name)
                writer.add_scalar(name, value, step)
    touched = [(step, len(IDS[: step + 1].unique())) for step in range(64)]
    assert events(tmp_path, "item _new_/touched") == touched
    run, last = tracker.snapshot(), tracker.metrics()
    assert metrics["item _new_/drift_max"] in run.drift()["max"][-3:].to_list()
    assert last.keys() == metrics.keys() and last["item _new_/lookups"] == IDS.numel()
    assert last["item _new_/effective_rank"] == run.health()["effective_rank"][-1]


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(100, 4)

    def training_step(self, ids):
        self.log("loss", loss := self.item(ids).pow(2).mean())
        return loss

    def validation_step(self, ids):
        self.item(ids * 0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, epochs, *callbacks, model=None, **options):
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        **dict(
            default_root_dir=folder, max_epochs=epochs, callbacks=list(callbacks), accelerator="cpu"
        ),
        **dict(accumulate_grad_batches=2, log_every_n_steps=4, enable_progress_bar=False),
        enable_model_summary=False,
    )
    trainer.fit(
        model := model or Lit(), torch.utils.data.DataLoader(IDS, 4), [IDS[0, :1]], **options
    )
    return model.item.weight.detach()


def assert_follows(run, first, last):
    assert run.rows("item")["last_step"].max() == 7 and run.steps == 8
    lines = run.rows("item")
    counted = {row: count for row, count in lines.select("row", "count").rows() if count}
    assert counted == Counter(IDS.flatten().tolist())
    assert lines["drift"].to_list() == pytest.approx(
        (last - first)[lines["row"].to_list()].norm(dim=1).tolist(), abs=1e-6
    )


@pytest.mark.filterwarnings("ignore::UserWarning", "error::recviz.RecvizWarning")
def test_lightning_follows_steps_and_resumes(tmp_path):
    callback = recviz.callbacks.Lightning(log_dir=tmp_path / "log")
    first = fit(tmp_path / "a", 1, callback)
    assert torch.equal(first, fit(tmp_path / "plain", 1))
    logged = events(tmp_path / "a", "recviz/item/lookups")
    assert logged == [(3, 128), (7, 256), (8, 257)]
    assert [step for step, _ in logged[:2]] == [step for step, _ in events(tmp_path / "a", "loss")]
    last = fit(tmp_path / "b", 2, callback, ckpt_path=next(tmp_path.glob("a/**/*.ckpt")))
    assert [step for step, _ in events(tmp_path / "b", "recviz/item/touched")] == [11, 15, 16]
    assert_follows(run := recviz.load(tmp_path / "log"), first, last)
    assert "the trainer's step 8" in run.notes[-1] and run.ranks()["status"][0] == "finished"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_failure_is_logged_and_a_wrong_option_stops_nothing(tmp_path):
    model = Lit()
    model.validation_step = lambda ids: 1 / (model.global_step == 0) and None
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, 1, recviz.callbacks.Lightning(log_dir=tmp_path / "log"), model=model)
    assert recviz.load(tmp_path / "log").ranks()["status"][0] == "failed"
    with pytest.warns(recviz.RecvizWarning, match="No table is named 'user'"):
        fit(tmp_path, 1, recviz.callbacks.Lightning(skip="user"))
    with pytest.raises(TypeError, match="lables"):
        recviz.callbacks.Lightning(lables={})


class Fused(lightning.LightningModule):
    def __init__(self, is_automatic):
        super().__init__()
        self.automatic_optimization = is_automatic
        self.tables = Tables([(100, 8, EmbeddingLocation.HOST, ComputeDevice.CPU)])

    def training_step(self, ids):
        loss = self.tables(ids.flatten(), torch.arange(ids.numel() + 1)).square().mean()
        return loss if self.automatic_optimization else self.manual_backward(loss)

    def configure_optimizers(self):
        return None


class ByHand(Lit):
    """It accumulates two batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, ids, index):
        self.manual_backward(self.item(ids).pow(2).mean())
        if index % 2:
            self.optimizers().step(), self.optimizers().zero_grad()


@pytest.mark.filterwarnings("ignore::UserWarning", "error::recviz.RecvizWarning")
@pytest.mark.parametrize(
    ("make", "steps"), [(lambda: Fused(True), 16), (lambda: Fused(False), 16), (ByHand, 8)]
)
def test_lightning_with_only_fused_optimizers_or_its_own_accumulation(make, steps):
    callback, quiet = recviz.callbacks.Lightning(), dict(logger=False, enable_checkpointing=False)
    trainer = lightning.Trainer(callbacks=[callback], max_epochs=1, accelerator="cpu", **quiet)
    trainer.fit(make(), torch.utils.data.DataLoader(IDS, 4))
    assert callback.tracker.snapshot().steps == steps


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(100, 4)

    def forward(self, ids):
        return {"loss": self.item(ids).pow(2).mean()}


def train(folder, epochs, *callbacks, **options):
    torch.manual_seed(0)
    arguments = transformers.TrainingArguments(
        *(folder,),
        **dict(
            num_train_epochs=epochs, per_device_train_batch_size=4, gradient_accumulation_steps=2
        ),
        **dict(logging_steps=4, report_to="tensorboard", use_cpu=True, disable_tqdm=True),
        **dict(save_strategy="epoch", lr_scheduler_type="constant", learning_rate=0.01),
    )
    examples, model = [{"ids": ids} for ids in IDS], Plain()
    transformers.Trainer(model, arguments, train_dataset=examples, callbacks=list(callbacks)).train(
        **options
    )
    return model.item.weight.detach()


def test_a_logger_that_counts_its_calls_gets_no_more_of_them(tmp_path):
    class Counting(transformers.integrations.DVCLiveCallback):
        """DVCLive takes each call for its next step."""

        def __init__(self):
            self.calls, self._initialized = [], True

        def on_log(self, args, state, control, logs=None, **given):
            self.calls.append(logs)

        def on_train_end(self, *args, **given):
            pass

        on_save = on_train_end

    alone, beside = Counting(), Counting()
    train(tmp_path / "a", 1, alone)
    train(tmp_path / "b", 1, recviz.callbacks.HuggingFace(), beside)
    assert [logs["recviz/item/lookups"] for logs in beside.calls] == [128, 256, 256]
    assert [logs.get("loss") for logs in beside.calls] == [logs.get("loss") for logs in alone.calls]


def test_hugging_face_follows_steps_and_resumes(tmp_path, capsys):
    callback = recviz.callbacks.HuggingFace(prefix="")
    first = train(tmp_path / "a", 1, callback)
    assert torch.equal(first, train(tmp_path / "plain", 1))
    assert events(tmp_path / "a", "train/item/lookups") == [(4, 128), (8, 256), (8, 256)]
    assert [step for step, _ in events(tmp_path / "a", "train/loss")] == [4, 8]
    assert "lookups" not in capsys.readouterr().out
    last = train(
        tmp_path / "b", 2, callback, resume_from_checkpoint=str(tmp_path / "a/checkpoint-8")
    )
    assert [step for step, _ in events(tmp_path / "b", "train/item/touched")] == [12, 16, 16]
    assert_follows(callback.tracker.snapshot(), first, last)
