// Keeps the kernel's answer to one question, and asks again as frames outdate it.

// Milliseconds. An answer costs the kernel a pass over the table, so it is renewed only after ten
// times as long as it took, within these bounds.
const [LEAST_REST, MOST_REST] = [1500, 10_000];
// Milliseconds of quiet before asking what is being typed, and until a wait is worth a notice.
const [TYPING, NOTICEABLE] = [120, 1000];

/** `draw(question, frame)` returns the `answer` so far, and whether the rest is `late`. */
export function createAsker(kernel, topic, redraw) {
  let [asked, timer] = [{}, null];

  function send(question, mine) {
    const [start, parts] = [performance.now(), {}];
    mine.pending = true;
    kernel.ask(topic, question, (part) => {
      Object.assign(parts, part);
      // An answer that is being renewed stays until the new one is whole.
      if (part.done || !mine.answer?.done) mine.answer = parts;
      if (part.done) Object.assign(mine, { pending: false, took: performance.now() - start });
      redraw();
    });
    if (!mine.answer) timer = setTimeout(() => ((mine.late = true), redraw()), NOTICEABLE);
  }

  function draw(question, frame) {
    const key = JSON.stringify(question);
    const same = key === asked.key;
    if (!same || (frame !== asked.frame && !asked.pending)) {
      clearTimeout(timer);
      asked = Object.assign(same ? asked : { key }, { frame, pending: true });
      const rest = Math.min(Math.max(LEAST_REST, 10 * asked.took), MOST_REST);
      const wait = same ? rest : question?.choice?.text ? TYPING : 0;
      if (question && kernel) timer = setTimeout(send, wait, question, asked);
    }
    return { answer: asked.answer, late: asked.late && !asked.answer?.done };
  }

  return { draw, stop: () => clearTimeout(timer) };
}
