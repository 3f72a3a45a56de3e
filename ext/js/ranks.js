// The panel of ranks: a line per rank, and its load from all tables and from the chosen one.

import { absence, createChart } from "./chart.js";
import { box, section } from "./dom.js";
import { about, whole } from "./format.js";
import { records } from "./frame.js";
import { createList } from "./list.js";

const isInTrouble = ({ status }) => ["failed", "stale", "missing"].includes(status);
const rankColumn = (title, help, value, more = {}) => ({
  title,
  help,
  value,
  text: (line) => whole(line.status === "missing" ? null : value(line)),
  ...more,
});

const RANK_COLUMNS = [
  { title: "Rank", words: true, text: (line) => String(line.rank) },
  { title: "Status", words: true, text: (line) => line.status, alarm: isInTrouble },
  rankColumn("Steps", "At the rank's last write", (line) => line.steps),
  rankColumn("Lookups", "In all the shards that the rank holds", (line) => line.lookups, {
    bar: (line) => line.share,
  }),
  rankColumn("Table: rows", "The chosen table's rows on this rank", (line) => line.own?.rows),
  rankColumn("Table: touched", "Those that were looked up", (line) => line.own?.touched, {
    text: ({ own, exact }) => about(exact, whole(own?.touched)),
  }),
  rankColumn("Table: lookups", "Their lookups", (line) => line.own?.lookups),
];

/** Every rank of the job, whether or not it has anything to draw. */
export function rankAxis({ ranks: { rank } }) {
  return { xaxis: { range: [-0.6, rank.length - 0.4], ...(rank.length <= 16 && { dtick: 1 }) } };
}

function loadTraces(lines, lookups) {
  const trace = (chosen) => ({ x: chosen.map(({ rank }) => rank), y: chosen.map(lookups) });
  const having = (...wanted) => lines.filter(({ status }) => wanted.includes(status));
  return [lines.filter((line) => !isInTrouble(line)), having("failed", "stale"), having("missing")].map(trace);
}

function imbalance(lines, lookups) {
  const present = lines.filter(({ status }) => status !== "missing");
  const total = present.reduce((sum, line) => sum + lookups(line), 0);
  if (!total || present.length < 2) return "";
  const top = present.reduce((a, b) => (lookups(b) > lookups(a) ? b : a));
  const times = ((lookups(top) * present.length) / total).toFixed(2);
  return times === "1.00" ? "The load is even." : `Rank ${top.rank} has ${times}× the mean.`;
}

export function createRanksPanel() {
  const list = createList("rv-ranks", RANK_COLUMNS);
  const charts = [createChart("rv-load"), createChart("rv-table-load")];
  const all = section("Load per rank, all tables", charts[0].node);
  const one = section("", charts[1].node);

  async function draw({ Plotly, frame, table }) {
    const load = table.detail?.load;
    const held = new Map(records(load ?? {}).map((line) => [line.rank, line]));
    const most = Math.max(...frame.ranks.lookups);
    const lines = records(frame.ranks).map((line) => ({
      ...line,
      share: line.lookups / most,
      own: held.get(line.rank),
      exact: table.exact,
    }));
    // Ranks in trouble come first, so that they are in sight among hundreds.
    list.show([...lines.filter(isInTrouble), ...lines.filter((line) => !isInTrouble(line))]);
    const [total, own] = [(line) => line.lookups, (line) => line.own?.lookups ?? 0];
    const reason = absence(frame, table);
    all.remark(imbalance(lines, total));
    one.entitle(`Load per rank, ${table.name}`);
    one.remark(!reason && imbalance(lines, own));
    if (!frame.steps) return charts.forEach((chart) => chart.say(reason));
    const [axes, subject] = [rankAxis(frame), lines.length];
    await charts[0].draw(Plotly, "load", subject, loadTraces(lines, total), axes);
    if (reason) return charts[1].say(reason);
    await charts[1].draw(Plotly, "load", `${subject} ${table.index}`, loadTraces(lines, own), axes);
  }

  return { node: box("rv-panel", list.node, box("rv-across", all.node, one.node)), charts, draw };
}
