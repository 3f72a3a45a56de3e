// Selected or found rows: first from those in the frame, then from the kernel's answer.
// recviz/widgets/_drill.py describes a choice, and applies it in the same way.

import { box, element, setText } from "./dom.js";
import { counted, measure, whole } from "./format.js";
import { records } from "./frame.js";
import { createRowDetail } from "./rowdetail.js";
import { createRowList, ROW_COLUMNS } from "./rowlist.js";

// Milliseconds of quiet before asking: after typing, and after a frame outdates the answer.
// An answer costs the kernel a pass over the table, which must not happen at every frame.
const [ASK_AFTER, ASK_AGAIN_AFTER] = [200, 1500];

const stepColumn = (title, key) => ({ title, value: (l) => l[key], text: (l) => whole(l[key]) });
const CHOSEN_COLUMNS = [
  ...ROW_COLUMNS.slice(0, 4),
  stepColumn("First step", "first"),
  stepColumn("Last step", "last"),
  ...ROW_COLUMNS.slice(5),
];

const alike = (a, b) => JSON.stringify(a) === JSON.stringify(b);

function knownRows({ detail }) {
  const hottest = records(detail?.hottest).map((line, at) => ({ ...line, rank: at + 1 }));
  // Earlier lists have longer labels, or ranks.
  const lines = [...hottest, ...["moved", "movers", "sample"].flatMap((k) => records(detail?.[k]))];
  return new Map(lines.reverse().map((line) => [line.row, line]));
}

function matching(known, { text, step, table: _, ...ranges }) {
  const named = (line) => /^\d+$/.test(text) && line.row === Number(text);
  const inside = (value, [low, high]) => Number.isFinite(value) && value >= low && value <= high;
  const passes = (line) =>
    text
      ? named(line) || line.label?.toLowerCase().includes(text.toLowerCase())
      : Object.entries(ranges).every(([key, range]) => inside(line[key], range)) &&
        (!step || (line.last >= step[0] && line.first <= step[1]));
  const order = (a, b) => named(b) - named(a) || b.lookups - a.lookups || a.row - b.row;
  return [...known.values()].filter(passes).sort(order);
}

function described({ text, row, rank, step, lookups, drift }) {
  const span = (ends, format = whole) => [...new Set(ends.map((end) => format(end)))].join("–");
  if (text) return `matching “${text}”`;
  if (drift) {
    const counts = span([Math.ceil(lookups[0]), Math.floor(lookups[1])]);
    return `with ${counts} lookups and drift ${span(drift.map((d) => Math.max(0, d)), measure)}`;
  }
  const some = (noun, ends) => `${noun}${ends[0] === ends[1] ? "" : "s"} ${span(ends)}`;
  const where = row ? `with ${some("id", row)}` : `at ${some("rank", rank)}`;
  return step ? `${where}, in use around ${some("step", step)}` : where;
}

/**
 * `kernel` has the `choice` made earlier, `select(choice)`, and `ask(question, onAnswer)`, which
 * drops the answers to earlier questions.
 */
export function createDrill(change, kernel) {
  const search = element("input", { type: "search", maxLength: 200 });
  search.setAttribute("aria-label", (search.placeholder = "Find a row by id or label"));
  const [summary, waits, print] = ["rv-summary", "rv-print rv-waits", "rv-print"].map((n) => box(n));
  const onclick = () => change({ choice: null, row: null });
  const clear = element("button", { type: "button", className: "rv-link", onclick }, "Clear");
  const list = createRowList("rv-selected", change, CHOSEN_COLUMNS);
  const results = box("", list.node, print);
  const detail = createRowDetail(change);
  const heading = box("rv-search", search, summary, clear);
  // The notice comes and goes, and above the list it would move lines from under the pointer.
  const node = box("rv-drill", heading, results, waits, detail.node);
  let [asked, answered, timer, shownChoice] = [{}, {}, null, undefined];

  function ask(question, frame) {
    const key = JSON.stringify(question);
    const same = key === asked.key;
    if (same && (frame === asked.frame || asked.pending)) return;
    clearTimeout(timer);
    const mine = (asked = { key, frame, pending: !same });
    if (!question.choice && question.row == null) return;
    const onAnswer = (answer) => {
      [answered, mine.pending] = [{ ...question, answer }, false];
      change({});
    };
    const send = () => ((mine.pending = true), kernel.ask(question, onAnswer));
    timer = setTimeout(send, same ? ASK_AGAIN_AFTER : ASK_AFTER);
  }

  function drawChoice({ frame, table, choice, row }, known, answer) {
    const lines = answer ? records(answer.rows) : matching(known, choice);
    const total = answer?.total ?? lines.length;
    const ranked = table.detail?.hottest.row.length ?? 0;
    const all = Boolean(answer) || (choice.rank ? ranked : known.size) >= table.touched;
    const count = `${all && table.exact ? "" : "At least "}${counted(total, "row")}`;
    setText(summary, `${total || all ? count : "No row at hand"} ${described(choice)}`);
    list.node.hidden = !lines.length;
    list.show(lines, (line) => line.row === row);
    const remarks = [
      total > lines.length && `The ${lines.length} hottest are listed.`,
      answer && answer.steps !== frame.steps && `As of step ${whole(answer.steps - 1)}.`,
      !all && !kernel && `This file holds ${whole(known.size)} of the table's touched rows.`,
      !all && !answer && choice.rank && `Only the ${ranked} hottest rows' ranks are at hand.`,
      choice.drift && answer && "These are all the rows in the box, plotted or not.",
      choice.step &&
        "Only a row's first and last step are known, so some may have skipped these steps." +
          " Lookups are for the whole run.",
      kernel && total > 0 && "In Python: dashboard.selection.",
    ];
    setText(print, remarks.filter(Boolean).join(" "));
  }

  async function draw(state) {
    const { frame, table, choice, row } = state;
    search.oninput = () => {
      const text = search.value.trim();
      change({ choice: (shownChoice = text ? { table: table.index, text } : null), row: null });
    };
    // A draw can lag behind typing, which it must not undo.
    if (choice !== shownChoice && (!choice?.text || shownChoice === undefined)) {
      search.value = choice?.text ?? "";
      shownChoice = choice;
    }
    if (kernel) ask({ table: table.index, choice, row }, frame);
    const answer = answered.table === table.index ? answered.answer : null;
    const aboutChoice = alike(answered.choice, choice) && answer?.rows ? answer : null;
    const aboutRow = answered.row === row && answer?.line ? answer : null;
    const lacking = kernel && ((choice && !aboutChoice) || (row != null && !aboutRow));
    const waiting = "From the rows at hand. More detail is waiting for the kernel to be idle.";
    setText(waits, (!asked.pending && answer?.failure) || waiting);
    waits.hidden = !lacking;
    results.hidden = clear.hidden = !choice;
    detail.node.hidden = row == null;
    const known = choice || row != null ? knownRows(table) : null;
    if (choice) drawChoice(state, known, aboutChoice);
    else setText(summary, "Or drag on the heatmap or the drift plot. Click any row for its detail.");
    if (row == null) return;
    const listed = [answer?.rows, answer?.neighbours?.row && answer.neighbours, table.detail?.map];
    const others = listed.flatMap((columns) => (columns ? records(columns) : []));
    await detail.draw(state, known.get(row) ?? others.find((line) => line.row === row), aboutRow);
  }

  return { node, charts: detail.charts, draw, stop: () => clearTimeout(timer) };
}
