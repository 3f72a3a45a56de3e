// Selected or found rows: first from those in the frame, then from the kernel's answer.

import { createAsker } from "./asker.js";
import { described, matching, typedChoice } from "./choice.js";
import { box, element, setText } from "./dom.js";
import { counted, whole } from "./format.js";
import { records } from "./frame.js";
import { createRowDetail } from "./rowdetail.js";
import { createRowList, ROW_COLUMNS, unknownRemark } from "./rowlist.js";

const stepColumn = (title, key) => ({ title, value: (l) => l[key], text: (l) => whole(l[key]) });
const CHOSEN_COLUMNS = [
  ...ROW_COLUMNS.slice(0, 5),
  stepColumn("First step", "first"),
  stepColumn("Last step", "last"),
  ...ROW_COLUMNS.slice(6),
];

function knownRows({ detail }) {
  const hottest = records(detail?.hottest).map((line, at) => ({ ...line, rank: at + 1 }));
  // Earlier lists have longer labels, or ranks.
  const lines = [...hottest, ...["moved", "movers", "sample"].flatMap((k) => records(detail?.[k]))];
  return new Map(lines.reverse().map((line) => [line.row, line]));
}

/** Why some of what was asked is missing, or "". */
function shortfall(kernel, askings) {
  const failed = askings.find(({ answer }) => answer?.failure);
  const open = askings.filter(({ answer }) => !answer?.done);
  if (failed) return failed.answer.failure;
  if (!kernel || !open.length) return "";
  if (kernel.state !== "open") return "From the rows at hand, as there is no kernel to ask.";
  if (!open.some(({ late }) => late)) return "";
  if (open.every(({ answer }) => answer)) return "The rest needs weights, which are read between steps…";
  if (kernel.whileBusy) return "From the rows at hand, until the kernel answers…";
  return "From the rows at hand. This front end can ask for the rest only when no cell is running.";
}

/** `kernel`, if any, is described in link.js. */
export function createDrill(change, kernel) {
  const search = element("input", { type: "search", maxLength: 200 });
  search.setAttribute("aria-label", (search.placeholder = "Find a row by id or label, or 100-200"));
  const [summary, waits, print] = ["rv-summary", "rv-print rv-waits", "rv-print"].map((n) => box(n));
  const onclick = () => change({ choice: null, row: null });
  const clear = element("button", { type: "button", className: "rv-link", onclick }, "Clear");
  const list = createRowList("rv-selected", change, CHOSEN_COLUMNS);
  const hint = box("rv-print rv-hint", "In Python: ", element("code", {}, kernel?.hint ?? ""));
  const results = box("", list.node, print, hint);
  const detail = createRowDetail(change);
  const heading = box("rv-search", search, summary, clear);
  // The notice comes and goes, and above the list it would move lines from under the pointer.
  const node = box("rv-drill", heading, results, waits, detail.node);
  const askers = ["choice", "row"].map((topic) => createAsker(kernel, topic, () => change({})));
  let shownChoice;

  function drawChoice({ frame, table, choice, row }, known, answer) {
    const lines = answer ? records(answer.rows) : matching([...known.values()], choice);
    const total = answer?.total ?? lines.length;
    const ranked = table.detail?.hottest?.row.length ?? 0;
    const all = Boolean(answer) || (choice.rank ? ranked : known.size) >= table.touched;
    const sampledDrift = choice.drift && answer?.unmeasured;
    const exact = all && table.exact && !sampledDrift;
    const count = `${exact ? "" : "At least "}${counted(total, "row")}`;
    setText(summary, `${total || exact ? count : "No row at hand"} ${described(choice)}`);
    list.node.hidden = !lines.length;
    list.show(lines, (line) => line.row === row);
    const remarks = [
      total > lines.length && `The ${lines.length} hottest are listed.`,
      answer && answer.steps !== frame.steps && `As of step ${whole(answer.steps - 1)}.`,
      !all && !kernel && `This file holds ${whole(known.size)} of the table's touched rows.`,
      !all && !answer && choice.rank && `Only the ${ranked} hottest rows' ranks are at hand.`,
      choice.drift && answer && exact && "These are all the rows in the box, plotted or not.",
      sampledDrift && `${counted(answer.unmeasured, "more row")} with such lookups had no drift kept.`,
      answer && unknownRemark(lines),
      choice.step &&
        "Only a row's first and last step are known, so some may have skipped these steps." +
          " Lookups are for the whole run.",
    ];
    setText(print, remarks.filter(Boolean).join(" "));
    hint.hidden = !kernel || kernel.state === "gone" || !total;
  }

  async function draw(state) {
    const { frame, table, choice, row } = state;
    search.oninput = () => {
      const text = search.value.trim();
      change({ choice: (shownChoice = text ? typedChoice(text, table) : null), row: null });
    };
    // A draw can lag behind typing, which it must not undo.
    if (choice !== shownChoice && !(choice && search === search.getRootNode().activeElement)) {
      search.value = choice?.text ?? "";
      shownChoice = choice;
    }
    const questions = [choice && { choice }, row == null ? null : { row }];
    const askings = askers.map((asker, at) =>
      asker.draw(questions[at] && { table: table.index, ...questions[at] }, frame),
    );
    const [aboutChoice, aboutRow] = askings.map(({ answer }) => answer);
    setText(waits, shortfall(kernel, askings.filter((_, at) => questions[at])));
    waits.hidden = !waits.textContent;
    results.hidden = clear.hidden = !choice;
    detail.node.hidden = row == null;
    const known = choice || row != null ? knownRows(table) : null;
    if (choice) drawChoice(state, known, aboutChoice?.rows && aboutChoice);
    else setText(summary, `Or drag on the heatmap${table.dim ? " or the drift plot" : ""}. Click any row for its detail.`);
    if (row == null) return;
    const others = [aboutChoice?.rows, table.detail?.map].flatMap((columns) => records(columns));
    const line = known.get(row) ?? others.find((other) => other.row === row);
    await detail.draw(state, line, aboutRow?.line && aboutRow);
  }

  const stop = () => askers.forEach((asker) => asker.stop());
  return { node, results, detail: detail.node, charts: detail.charts, draw, stop };
}
