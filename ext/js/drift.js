// The panel of drift: its quantiles over time, drift against lookups, and the rows that moved most.

import { absence, coarseness, createChart } from "./chart.js";
import { box, section } from "./dom.js";
import { counted, finite, plain } from "./format.js";
import { records } from "./frame.js";
import { createRowList } from "./rowlist.js";

const pointTrace = (lines) => ({
  x: lines.map((line) => line.lookups),
  y: lines.map((line) => finite(line.drift)),
  text: lines.map(({ row, label }) => (label ? `${plain(label)}<br>Row ${row}` : `Row ${row}`)),
});

export function createDriftPanel() {
  const charts = [createChart("rv-bands"), createChart("rv-scatter")];
  const list = createRowList("rv-moved");
  const bands = section("Drift of the touched rows", charts[0].node);
  const scatter = section("Drift against lookups", charts[1].node);
  const moved = section("Rows that moved most", list.node);

  async function draw({ Plotly, frame, table }) {
    const { detail } = table;
    const unmeasured = detail?.bands[0].x.length ? "" : "Drift was not measured for this table.";
    const reason = absence(frame, table) || unmeasured;
    list.show(records(detail?.moved));
    moved.remark(table.driftExact ? "" : "≈ Among a sample of the rows.");
    bands.remark(
      detail?.bands[0].text.includes("≈") && "≈ The lines come from a sample of the rows.",
      typeof table.driftMax === "string" && "Some weights are not finite, which leaves gaps.",
      !reason && coarseness(frame, table),
    );
    scatter.remark(!reason && `A uniform sample of ${counted(detail.sample.row.length, "row")}.`);
    if (reason) return charts.forEach((chart) => chart.say(reason));
    const xaxis = frame.steps < 8 ? { dtick: 1 } : {};
    await charts[0].draw(Plotly, "bands", table.index, detail.bands, { xaxis });
    const extremes = [...records(detail.hottest), ...records(detail.moved)];
    const points = [records(detail.sample), extremes].map(pointTrace);
    await charts[1].draw(Plotly, "scatter", table.index, points);
  }

  return { node: box("rv-panel rv-across", bands.node, scatter.node, moved.node), charts, draw };
}
