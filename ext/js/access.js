// The panel of accessed rows: the heatmap, and the hottest rows beside it.

import { absence, createChart, outline, stepAxis, stepMark } from "./chart.js";
import { box, chooser, section } from "./dom.js";
import { about, percent, whole } from "./format.js";
import { records } from "./frame.js";
import { createList } from "./list.js";
import { createRowList, lateRemark } from "./rowlist.js";

const usedShare = (field) => field.touched / field.rows;

const FIELD_COLUMNS = [
  { title: "Field", words: true, text: (field) => field.name },
  { title: "First row", value: (field) => field.first, text: (field) => whole(field.first) },
  { title: "Rows", value: (field) => field.rows, text: (field) => whole(field.rows) },
  {
    title: "Touched",
    value: usedShare,
    bar: usedShare,
    text: (field) => about(field.exact, percent(usedShare(field))),
  },
  { title: "Lookups", value: (field) => field.lookups, text: (field) => whole(field.lookups) },
  {
    title: "Untrained",
    help: "The share of its lookups outside training that hit rows which no lookup has trained",
    when: (field) => field.cold != null,
    value: (field) => field.cold,
    bar: (field) => field.cold,
    text: (field) => about(field.exact, percent(field.cold)),
  },
];

/** Where `value` on one rising scale lies on another that has the same points. */
function converted(value, from, to) {
  const at = Math.max(0, Math.min(from.findLastIndex((edge) => edge <= value), from.length - 2));
  return to[at] + ((value - from[at]) / (from[at + 1] - from[at])) * (to[at + 1] - to[at]);
}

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
  const orders = { field: "By field", row: "By row id", popularity: "By popularity" };
  const toggle = chooser("rv-toggle", orders, (order) => change({ order }));
  let drawn = null;
  const onBox = (x, y) => select(x, y.map((place) => converted(place, drawn.places, drawn.y)));
  function select(x, y) {
    const [step, rows] = [snapped(drawn.x, x), snapped(drawn.y, y)];
    if (!step || !rows) return change({ choice: null });
    const choice = { table: drawn.table, [drawn.key]: rows };
    // Every step means every step to come, too.
    if (step[0] > 0 || step[1] < drawn.x.at(-1) - 1) choice.step = step;
    change({ choice, row: null });
  }
  function onPoint({ customdata: [, firstRow, , firstStep] }) {
    select([firstStep, firstStep], [firstRow, firstRow]);
  }
  const chart = createChart("rv-heatmap", { onBox, onPoint });
  const list = createRowList("rv-hottest", change);
  const heat = section("Lookups over time", chart.node, toggle.node);
  const hot = section("Hottest rows", list.node);
  const fields = createList("rv-fields", FIELD_COLUMNS, ({ table, first, rows }) =>
    change({ choice: { table, row: [first, first + rows - 1] }, row: null }),
  );

  async function draw({ Plotly, frame, table, choice, row, step, order: wanted = "field" }) {
    const hasFields = Boolean(table.detail?.fields);
    const order = wanted === "field" && !hasFields ? "row" : wanted;
    toggle.node.querySelector("[value=field]").hidden = fields.node.hidden = !hasFields;
    const exact = table.exact && table.detail?.fieldsExact;
    fields.show(
      records(table.detail?.fields).map((field) => ({ ...field, exact, table: table.index })),
      ({ first, rows }) => choice?.row?.[0] === first && choice.row[1] === first + rows - 1,
    );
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
    const xaxis = stepAxis(frame, table.detail.steps);
    const yaxis = order === "row" && table.rows < 8 ? { dtick: 1 } : {};
    const key = order === "popularity" ? "rank" : "row";
    const places = grid.y ?? trace.y;
    drawn = { x: trace.x, y: trace.y, places, table: table.index, key };
    const edges = ([first, last]) => [first, last + 1];
    const steps = choice?.step ?? [0, table.detail.steps - 1];
    const placed = (rows) => rows.map((edge) => converted(edge, trace.y, places));
    const marked = choice?.[key] ? outline(edges(steps), placed(edges(choice[key]))).shapes : [];
    const shapes = [...(grid.layout?.shapes ?? []), ...marked, ...stepMark(step, table.detail.steps)];
    const layout = { xaxis, yaxis: grid.layout?.yaxis ?? yaxis, shapes };
    const look = order === "field" ? "row" : order;
    await chart.draw(Plotly, look, `${table.index} ${order}`, [{ ...trace, y: places }], layout);
  }

  const beside = box("rv-beside", heat.node, hot.node);
  return { node: box("rv-panel", beside, fields.node), charts: [chart], draw };
}
