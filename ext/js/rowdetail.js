// One row: its lookups and drift over time, and its nearest neighbours.

import { createChart } from "./chart.js";
import { box, element, section, setText } from "./dom.js";
import { counted, finite, measure, whole } from "./format.js";
import { records } from "./frame.js";
import { createRowList, ROW_COLUMNS, unknownRemark } from "./rowlist.js";

const COSINE_COLUMN = {
  title: "Cosine",
  value: (line) => line.similarity,
  text: (line) => finite(line.similarity)?.toFixed(2) ?? "–",
};
const UNFOLLOWED =
  "History is kept for the 20 hottest rows, and for those that you name with --watch after %recviz, or watch= in track.";

function facts(line) {
  if (line?.lookups == null) return "";
  if (!line.lookups) return "Never looked up.";
  const steps = `first at step ${whole(line.first)} and last at ${whole(line.last)}`;
  const from = (step) => (step == null ? "" : ` since step ${whole(step)}`);
  const lookups = counted(line.lookups, "lookup");
  const counts = line.countFrom == null ? `${lookups}, ${steps}` : lookups + from(line.countFrom);
  return `${counts}.${line.drift == null ? "" : ` Drift ${measure(line.drift)}${from(line.driftFrom)}.`}`;
}

/** A frame's checkpoints, up to the row as it is now. */
function untilNow(history, line, step) {
  const points = records(history).filter((point) => point.step < step);
  return line?.lookups ? [...points, { ...line, step }] : points;
}

export function createRowDetail(change) {
  const charts = [createChart("rv-history"), createChart("rv-history")];
  const list = createRowList("rv-neighbours", change, [...ROW_COLUMNS.slice(0, 3), COSINE_COLUMN]);
  const absent = box("rv-message");
  const near = section("Nearest neighbours", box("", list.node, absent));
  const over = ["Its lookups", "Its drift"].map((t, at) => section(t, charts[at].node));
  const [title, summary] = [box("rv-title"), box("rv-summary")];
  const onclick = () => change({ row: null });
  const close = element("button", { type: "button", className: "rv-link", onclick }, "Close");
  const parts = box("rv-trio", ...over.map(({ node }) => node), near.node);
  const [unknown, unfollowed] = [box("rv-print rv-unknown"), box("rv-print", UNFOLLOWED)];
  const node = box("rv-row", box("rv-search", title, summary, close), unknown, unfollowed, parts);

  /** `line` is what the browser knows of the row, and `answer` what the kernel said, if it has. */
  async function draw({ Plotly, frame, table, row }, line, answer) {
    if (answer) [line] = records(answer.line);
    const name = line?.label ?? (line?.rawId && `id ${line.rawId}`);
    setText(title, name ? `Row ${row}: ${name}` : `Row ${row}`);
    const behind = answer && answer.steps !== frame.steps;
    setText(summary, facts(line) + (behind ? ` As of step ${whole(answer.steps - 1)}.` : ""));
    setText(unknown, answer?.done ? unknownRemark([line]) : "");
    unknown.hidden = !unknown.textContent;
    const waiting = frame.offline ? "There is no model here to compare rows in." : "Waiting…";
    const neighbours = answer?.neighbours ?? waiting;
    list.node.hidden = typeof neighbours === "string";
    absent.hidden = !list.node.hidden;
    if (list.node.hidden) setText(absent, neighbours);
    else list.show(records(neighbours));
    near.remark(!list.node.hidden && `Among the ${table.exact ? "" : "sampled "}rows that have been looked up.`);
    const known = table.detail?.histories?.[row];
    const points = answer ? records(answer.history) : untilNow(known, line, (table.detail ?? frame).steps - 1);
    unfollowed.hidden = points.length > 1;
    for (const { node } of over) node.hidden = !unfollowed.hidden;
    if (!unfollowed.hidden) return;
    const [x, subject] = [points.map(({ step }) => step), `${table.index} ${row}`];
    const trace = (key) => [{ x, y: points.map((point) => finite(point[key])) }];
    const axes = { xaxis: frame.steps < 8 ? { dtick: 1 } : {} };
    await charts[0].draw(Plotly, "rowLookups", subject, trace("lookups"), axes);
    await charts[1].draw(Plotly, "rowDrift", subject, trace("drift"), axes);
  }

  return { node, charts, draw };
}
