// The panel of accessed rows: the heatmap, and the hottest rows beside it.

import { absence, createChart, outline } from "./chart.js";
import { box, chooser, section } from "./dom.js";
import { records } from "./frame.js";
import { createRowList, lateRemark } from "./rowlist.js";

function heatTrace({ lookups, rowEdges, stepEdges: x, colours: [zmin, zmax], exact }, order) {
  const y = order === "popularity" ? rowEdges.map((edge) => edge + 1) : rowEdges;
  const columns = x.slice(1);
  const customdata = y.slice(1).map((end, i) =>
    columns.map((stop, j) => [lookups[i * columns.length + j], y[i], end - 1, x[j], stop - 1]),
  );
  const z = customdata.map((band) =>
    band.map(([count, firstRow, lastRow, firstStep, lastStep]) => {
      if (!count) return null;
      const area = Math.max(1, lastRow - firstRow + 1) * (lastStep - firstStep + 1);
      return Math.log10(count / area);
    }),
  );
  return { x, y, z, zmin, zmax, customdata, meta: [exact ? "" : "≈"] };
}

/** The first and last value in the cells that a range overlaps, or null if it misses them all. */
function snapped(edges, [low, high]) {
  if (high < edges[0] || low >= edges.at(-1)) return null;
  const end = edges.find((edge) => edge >= high && edge > low) ?? edges.at(-1);
  return [edges.findLast((edge) => edge <= low) ?? edges[0], end - 1];
}

export function createAccessPanel(change) {
  const orders = { row: "By row id", popularity: "By popularity" };
  const toggle = chooser("rv-toggle", orders, (order) => change({ order }));
  let drawn = null;
  function onBox(x, y) {
    const [step, rows] = [snapped(drawn.x, x), snapped(drawn.y, y)];
    if (!step || !rows) return change({ choice: null });
    const choice = { table: drawn.table, [drawn.key]: rows };
    // Every step means every step to come, too.
    if (step[0] > 0 || step[1] < drawn.x.at(-1) - 1) choice.step = step;
    change({ choice, row: null });
  }
  function onPoint({ customdata: [, firstRow, , firstStep] }) {
    onBox([firstStep, firstStep], [firstRow, firstRow]);
  }
  const chart = createChart("rv-heatmap", { onBox, onPoint });
  const list = createRowList("rv-hottest", change);
  const heat = section("Lookups over time", chart.node, toggle.node);
  const hot = section("Hottest rows", list.node);

  async function draw({ Plotly, frame, table, choice, row, order = "row" }) {
    const grid = table.detail?.[order];
    const reason = absence(frame, table);
    toggle.press(order);
    const hottest = records(table.detail?.hottest);
    list.show(hottest, (line) => line.row === row);
    hot.remark(table.detail?.trulyHottest === false && "Among the rows whose counts were kept.", lateRemark(hottest));
    heat.remark(
      !reason && grid.exact && "Blank cells had no lookups.",
      grid?.exact === false && table.complete && "≈ Estimated from a sample of the lookups.",
      !table.complete && "≈ Some lookups are missing; see the notes above.",
    );
    if (reason) return chart.say(reason);
    const trace = heatTrace(grid, order);
    // Steps, rows and ranks are whole numbers, which short axes would tick in fractions.
    const xaxis = table.detail.steps < 8 ? { dtick: 1 } : {};
    const yaxis = order === "row" && table.rows < 8 ? { dtick: 1 } : {};
    const key = order === "row" ? "row" : "rank";
    drawn = { x: trace.x, y: trace.y, table: table.index, key };
    const edges = ([first, last]) => [first, last + 1];
    const steps = choice?.step ?? [0, table.detail.steps - 1];
    const marked = choice?.[key] && outline(edges(steps), edges(choice[key]));
    await chart.draw(Plotly, order, table.index, [trace], { xaxis, yaxis, ...marked });
  }

  return { node: box("rv-panel rv-beside", heat.node, hot.node), charts: [chart], draw };
}
