// The panel of drift between two checkpoints. recviz/view/_changes.py makes its frame.

import { absence, createChart } from "./chart.js";
import { box, section } from "./dom.js";
import { counted, finite, measure, percent, rowHover } from "./format.js";
import { records } from "./frame.js";
import { createList } from "./list.js";
import { createMapTracer } from "./map.js";
import { ROW_COLUMNS } from "./rowlist.js";

const changeColumn = (title, key, format = measure) => ({
  title,
  value: (line) => line[key],
  text: (line) => format(line[key]),
  alarm: (line) => key !== "cosine" && typeof line[key] === "string",
});
const CHANGE_COLUMNS = [
  ...ROW_COLUMNS.slice(0, 3),
  changeColumn("Drift", "drift"),
  changeColumn("Cosine", "cosine", (cosine) => finite(cosine)?.toFixed(2) ?? "–"),
  changeColumn("Norm before", "before"),
  changeColumn("After", "after"),
];

const turnTrace = (lines) => ({
  x: lines.map((line) => finite(line.cosine)),
  y: lines.map((line) => finite(line.drift)),
  text: lines.map(rowHover),
});

function distanceTrace({ count, width, largest }, changed) {
  const end = (at) => (at + 1 < count.length ? (at + 1) * width : largest);
  return {
    x: count.map((_, at) => (at + 0.5) * width),
    y: count.map((rows) => rows / changed),
    text: count.map((_, at) => `Drift ${measure(at * width)}–${measure(end(at))}`),
    customdata: count,
    width: width * 0.9,
  };
}

export function createChangesPanel() {
  const charts = ["rv-distances", "rv-map", "rv-turns"].map((name) => createChart(name));
  const titles = ["How far the changed rows moved", "Where those that moved most went", "Drift against direction"];
  const [spread, map, turns] = titles.map((title, at) => section(title, charts[at].node));
  const list = createList("rv-rows rv-moved", CHANGE_COLUMNS);
  const moved = section("Rows that moved most", list.node);
  const mapTraces = createMapTracer();

  async function draw({ Plotly, frame, table }) {
    const { detail } = table;
    const reason = absence(frame, table) || (table.changed ? "" : "No row of this table changed.");
    const { count, width, largest } = detail?.distances ?? {};
    list.show(records(detail?.moved));
    spread.remark(
      !reason && largest > 1.001 * width * count.length && `The last bar holds everything up to ${measure(largest)}.`,
      !table.driftExact && "≈ From a sample of the rows.",
    );
    map.remark(!reason && `Arrows run from before to after. The axes show ${percent(detail.explained)} of the variance.`);
    turns.remark(!reason && `A uniform sample of ${counted(detail.sample.row.length, "changed row")}.`);
    if (reason) return charts.forEach((chart) => chart.say(reason));
    await charts[0].draw(Plotly, "distances", table.index, [distanceTrace(detail.distances, table.changed)]);
    await charts[1].draw(Plotly, "map", table.index, mapTraces(table));
    await charts[2].draw(Plotly, "turns", table.index, [detail.sample, detail.moved].map((own) => turnTrace(records(own))));
  }

  const sections = [spread, map, turns, moved].map(({ node }) => node);
  return { node: box("rv-panel rv-across", ...sections), charts, draw };
}
