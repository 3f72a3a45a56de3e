"""Answers views' questions in parts, without making a later one wait for a step."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from threading import Event

from recviz._names import clipped
from recviz._repeat import Repeater
from recviz.widgets._content import Json
from recviz.widgets._drill import Drill
from recviz.widgets._host import on_main_thread


class Questions:
    """An answer's parts name the question's `ask` as their `answer`. The last says `done`."""

    def __init__(self, drill: Drill, send: Callable[[Json], None]) -> None:
        self._drill, self._send = drill, send
        # For each view's question about a choice, and about a row: set when another replaces it.
        self._dropped: dict[tuple[str, bool], Event] = {}
        self._unfinished: deque[Iterator[None]] = deque()
        self._thread = Repeater("answers", self._finish)

    def ask(self, question: Json) -> None:
        topic, dropped = (str(question.get("view")), "row" in question), Event()
        self._dropped.pop(topic, Event()).set()
        self._dropped[topic] = dropped
        parts = self._parts(question, dropped)
        next(parts, None)
        if on_main_thread():  # No cell is running, and Colab shows nothing that other threads send.
            deque(parts, maxlen=0)
        else:
            self._unfinished.append(parts)
            self._thread.wake()

    def _parts(self, question: Json, dropped: Event) -> Iterator[None]:
        about, last = {"answer": question["ask"][:64]}, {}
        try:
            for part in self._drill.answers(question, dropped):
                self._send({**about, **part})
                yield
                if dropped.is_set():
                    return
        except Exception as error:  # The browser would otherwise wait for ever.
            last = {"failure": clipped(f"The kernel could not answer: {error}", 400)}
        self._send({**about, **last, "done": True})

    def _finish(self) -> None:
        while self._unfinished and not self._thread.stopped:
            deque(self._unfinished.popleft(), maxlen=0)
