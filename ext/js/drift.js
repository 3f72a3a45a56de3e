// The panel of drift: quantiles over time, a map, drift against lookups, and the rows that moved.

import { absence, createChart, outline, stepAxis, stepMark } from "./chart.js";
import { box, chooser, section } from "./dom.js";
import { counted, finite, percent, rowHover } from "./format.js";
import { records } from "./frame.js";
import { createMapTracer } from "./map.js";
import { createRowList, lateRemark } from "./rowlist.js";

const pointTrace = (lines) => ({
  x: lines.map((line) => line.lookups),
  y: lines.map((line) => finite(line.drift)),
  text: lines.map(rowHover),
  customdata: lines.map((line) => line.row),
});

export function createDriftPanel(change) {
  let index = null;
  const onPoint = ({ customdata: row }) => change({ row, reveal: "row" });
  const onBox = (lookups, drift) => change({ choice: { table: index, lookups, drift }, row: null });
  const charts = [
    createChart("rv-bands"),
    createChart("rv-scatter", { onBox, onPoint }),
    createChart("rv-map", { onPoint }),
  ];
  const mapTraces = createMapTracer();
  const list = createRowList("rv-moved", change);
  const rankings = { moved: "By distance", movers: "For their lookups" };
  const toggle = chooser("rv-toggle", rankings, (ranking) => change({ ranking }));
  const map = section("Where the hottest rows went", charts[2].node);
  const bands = section("Drift of the touched rows", charts[0].node);
  const scatter = section("Drift against lookups", charts[1].node);
  const moved = section("Rows that moved most", list.node, toggle.node);

  async function draw({ Plotly, frame, table, choice, row, step, ranking = "moved" }) {
    const { detail } = table;
    index = table.index;
    const unmeasured = detail?.bands[0].x.length ? "" : "Drift was not measured for this table.";
    const reason = absence(frame, table) || unmeasured;
    toggle.press(ranking);
    const ranked = records(detail?.[ranking]);
    list.show(ranked, (line) => line.row === row);
    const adjusted = ranking === "movers";
    moved.remark(
      adjusted && !reason && "Against rows with as many lookups.",
      !reason && !(table.driftExact && detail.allRows) && "≈ Among the hottest rows and a sample.",
      lateRemark(ranked),
    );
    const mapped = !reason && detail.map.row.length > 0;
    map.remark(
      mapped && (detail.map.moved.includes(1) ? "Arrows run from start to now." : "None has moved visibly."),
      mapped && `The axes show ${percent(detail.explained)} of the variance.`,
    );
    bands.remark(
      detail?.bands[0].text.includes("≈") && "≈ The lines come from a sample of the rows.",
      typeof table.driftMax === "string" && "Some weights are not finite, which leaves gaps.",
    );
    scatter.remark(!reason && `A uniform sample of ${counted(detail.sample.row.length, "row")}.`);
    if (reason) return charts.forEach((chart) => chart.say(reason));
    const overTime = { xaxis: stepAxis(frame, detail.steps), shapes: stepMark(step, detail.steps) };
    await charts[0].draw(Plotly, "bands", table.index, detail.bands, overTime);
    const extremes = [...records(detail.hottest), ...records(detail.moved)];
    const points = [records(detail.sample), extremes].map(pointTrace);
    const marked = choice?.drift && outline(choice.lookups, choice.drift);
    await charts[1].draw(Plotly, "scatter", table.index, points, marked ?? {});
    if (mapped) await charts[2].draw(Plotly, "map", table.index, mapTraces(table));
    else charts[2].say("No row's values were kept.");
  }

  const sections = [bands, map, scatter, moved].map(({ node }) => node);
  return { node: box("rv-panel rv-across", ...sections), charts, draw };
}
