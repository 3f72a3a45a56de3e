"""Unchanged models from torch-rechub and transformers: quiet if healthy, and right if not."""

from collections import Counter

import pytest
import torch
import transformers
import zoo
from torch.nn import functional
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.matching import DSSM, SASRec
from torch_rechub.models.ranking import DIN, DeepFM

import recviz

pytestmark = pytest.mark.filterwarnings("error::recviz.RecvizWarning")
USERS, ITEMS, BATCH, STEPS = 600, 900, 128, 40


def skewed(rows, *shape):
    return 1 + (torch.rand(shape or (BATCH,)) ** 2 * (rows - 1)).long()


def history():
    return skewed(ITEMS, BATCH, 20) * (torch.arange(20) < torch.randint(2, 12, (BATCH, 1)))


def columns():
    device = (torch.rand(BATCH) > 0.9).long()
    return {"user": skewed(USERS), "item": skewed(ITEMS), "device": device, "history": history()}


def click_loss(model, batch):
    return functional.binary_cross_entropy(model(batch), (batch["item"] % 2).float())


def features():
    sizes = {"user": USERS, "item": ITEMS, "device": 5000}
    return [SparseFeature(name, rows, 16) for name, rows in sizes.items()]


def deepfm():
    sparse = features()
    return DeepFM(sparse, sparse, {"dims": [32]}), columns, click_loss


def din():
    user, item, device = features()
    item = SparseFeature("item", ITEMS, 16, padding_idx=0)
    past = SequenceFeature("history", ITEMS, 16, "concat", shared_with="item", padding_idx=0)
    return DIN([user, device], [past], [item], {"dims": [32]}, {"dims": [16]}), columns, click_loss


def dssm():
    user, item, _ = features()
    past = SequenceFeature("history", ITEMS, 16, "mean", shared_with="item", padding_idx=0)
    return DSSM([user, past], [item], {"dims": [16]}, {"dims": [16]}), columns, click_loss


def sasrec():
    def loss(model, batch):
        liked, other = model(batch)
        return (functional.softplus(other - liked) * (batch["seq"] > 0)).mean()

    def batch():
        seq = history()
        return {
            "seq": seq,
            "pos": seq.roll(1, 0) * (seq > 0),
            "neg": skewed(ITEMS, BATCH, 20) * (seq > 0),
        }

    sequences = [SequenceFeature("seq", ITEMS, 16, "concat", padding_idx=0)]
    sequences += [
        SequenceFeature(n, ITEMS, 16, "concat", shared_with="seq") for n in ("pos", "neg")
    ]
    return SASRec(sequences, max_len=20, dropout_rate=0.1, num_blocks=1), batch, loss


def language(kind, config):
    return kind(config), lambda: skewed(300, 8, 16), lambda model, ids: model(ids, labels=ids).loss


SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 3000}
GPT2 = transformers.GPT2Config(**SMALL, n_positions=32, bos_token_id=0, eos_token_id=0)
BERT = transformers.BertConfig(**SMALL, intermediate_size=32)
# Each with the table in which faults are planted.
MODELS = {
    "DeepFM": (deepfm, "embed_dict.item"),
    "DIN": (din, "embed_dict.item"),
    "DSSM": (dssm, "embed_dict.user"),
    "SASRec": (sasrec, "embed_dict.seq"),
    "GPT-2": (lambda: language(transformers.GPT2LMHeadModel, GPT2), "wte"),
    "BERT": (lambda: language(transformers.BertForMaskedLM, BERT), "word_embeddings"),
}


def fit(name, fault=None, tracked=True):
    torch.manual_seed(0)
    make, table = MODELS[name]
    model, batch, loss = make()
    (weight,) = (p for key, p in model.named_parameters() if key.endswith(f"{table}.weight"))
    learning = [p for p in model.parameters() if fault != "not_learning" or p is not weight]
    optimizer, losses = torch.optim.AdamW(learning, 1e-3), []
    tracker = recviz.track(model) if tracked else None
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(loss(model.train(), batch()))
        losses[-1].backward()
        optimizer.step()
    with torch.no_grad():
        losses.append(loss(model.eval(), batch()))
        if fault == "non_finite":
            weight[1] = torch.nan
    return [each.item() for each in losses], tracker and tracker.snapshot()


def grave(run):
    lines = run.findings().iter_rows(named=True)
    return [(line["kind"], line["table"]) for line in lines if line["severity"] != "info"]


@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_is_quiet_and_trains_as_before(name):
    losses, run = fit(name)
    assert losses == fit(name, tracked=False)[0]
    assert (run.steps, grave(run)) == (STEPS + 1, []), run
    assert run.tables()["read_directly"].sum() == (name in ("GPT-2", "BERT"))
    assert run.fields().is_empty() and "duplication" not in run.findings()["kind"]


@pytest.mark.parametrize("fault", ["not_learning", "non_finite"])
@pytest.mark.parametrize("name", MODELS)
def test_a_planted_fault_is_named(name, fault):
    ((kind, table),) = grave(fit(name, fault)[1])
    assert kind == fault and table.endswith(MODELS[name][1])


def test_a_candidate_and_its_history_are_kept_apart():
    lines = fit("DIN")[1].features(by_call=True)
    lengths = lines.filter(lines["table"].str.ends_with("item"))["mean_length"].sort().to_list()
    assert lengths == [1, pytest.approx(6.5, abs=0.2)]


def test_a_trainer_that_accumulates_and_resumes(tmp_path):
    torch.manual_seed(0)
    data = [{"input_ids": ids, "labels": ids} for ids in skewed(300, 256, 16)]

    def trainer(model, steps):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=steps,
            gradient_accumulation_steps=2,
            per_device_train_batch_size=4,
            save_steps=4,
            learning_rate=1e-3,
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        return transformers.Trainer(model, arguments, train_dataset=data)

    trainer(first := transformers.GPT2LMHeadModel(GPT2), 4).train()
    model, seen = transformers.GPT2LMHeadModel(GPT2), Counter()
    table = model.transformer.wte
    table.register_forward_hook(lambda _, ids, out: seen.update(ids[0].flatten().tolist()))
    with recviz.track(model) as tracker:
        trainer(model, 20).train(resume_from_checkpoint=True)
    run = tracker.snapshot()
    assert (run.steps, grave(run), zoo.counts_of(run, "wte")) == (32, [], seen)
    before = first.transformer.wte.weight.detach()
    zoo.assert_drift(run, "transformer.wte", before, table.weight.detach())
