"""The rule that makes steps from a model's events, as a table of cases."""

import pytest

from recviz.model import _steps

# Events, a word each. A pass begins with a call of the `model` or of a `part`, and may `return`. A
# lookup is `train`, `eval`, `no_grad`, or `blind` if its graph cannot be seen. `backward` and
# `free` name a pass by its number. Then each lookup's step, with * if it trains, and the steps.
CASES = {
    "a loop": ("model train return backward0 update model train return backward1", "0* 1*", 2),
    "two tables": ("model train train return backward0", "0* 0*", 1),
    "negatives": ("part train part train backward0 backward1 part train backward2", "0* 0* 1*", 2),
    "the model and a part": ("model train return part train backward1 backward0", "0* 0*", 1),
    "two calls of the model": ("model train return model train return backward1", "0* 1*", 2),
    "accumulation": ("model train backward0 model train backward1 update", "0* 1*", 2),
    "no_grad": ("model no_grad return model no_grad return", "0 1", 2),
    "eval mode": ("model eval return free0 model eval return free1", "0 1", 2),
    "eval mode that trains": ("model eval return backward0", "0*", 1),
    "a dry run": ("model train return free0 model train return free1", "0* 1*", 2),
    "scoring after training": ("model train backward0 model train return free1", "0* 1", 2),
    "parts that never train": ("part train free0 part train free1", "0* 1*", 2),
    "a kept graph, and then a step": ("part train part train backward1", "0* 1*", 2),
    "compiled parts": ("part blind part blind update part blind update", "0* 0* 1*", 2),
    "the user's steps": ("end model train backward0 model train backward1 end", "1* 1*", 2),
    "validation after an optimizer's step": (
        "model train backward0 stepped model no_grad return model train backward2 stepped "
        "model no_grad return",
        "0* 0 1* 1",
        2,
    ),
    "an empty step": ("end end", "", 2),
    "a pipeline": ("early early model return early model return model return", "0* 1* 2*", 3),
    "a model with no lookups": ("idle idle", "", 2),
}


def events(words):
    serial = -1
    for word in words.split():
        if word in ("model", "part"):
            yield _steps.Begin(serial := serial + 1, word == "model")
        elif word in ("train", "eval", "no_grad", "blind", "early"):
            training = word not in ("eval", "no_grad")
            yield _steps.Lookup("table", training, word != "no_grad", is_early=word == "early")
            yield from [_steps.HasGraph(serial)] * (word in ("train", "eval"))
        elif word[-1].isdigit():
            yield (_steps.Backward if word[0] == "b" else _steps.Freed)(int(word[-1]))
        elif word == "stepped":
            yield _steps.End(of_training=True)
        elif word in ("update", "idle"):
            yield _steps.OptimizerStep(1, is_idle=word == "idle")
        else:
            yield {"return": _steps.Leave, "end": _steps.End}[word]()


@pytest.mark.parametrize("is_watched", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_steps_follow_from_events_whoever_looks(case, is_watched):
    words, outcomes, count = CASES[case]
    steps, known = _steps.Steps(False, True, float("inf")), []
    for event in events(words):
        if is_watched:
            steps.as_things_stand()
        if is_watched and isinstance(event, _steps.Begin):
            steps.close(event.whole)
        steps.take(event)
        known += steps.settled()
    total, waiting = steps.as_things_stand()
    found = " ".join(f"{each.step}{'*' * each.trains}" for _, each in known + waiting)
    assert (found, total) == (outcomes, count)
