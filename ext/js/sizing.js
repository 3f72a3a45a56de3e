// The panel of a profile's table: how many rows its ids need, and what hashing them would cost.

import { absence, createChart } from "./chart.js";
import { box, section } from "./dom.js";
import { about, counted, percent, whole } from "./format.js";
import { createList, figureColumn } from "./list.js";

const NEEDED_COLUMNS = [
  { title: "Lookups", value: (line) => line.share, text: (line) => `${line.share}%` },
  figureColumn("Rows", "rows", whole),
  figureColumn("Of all ids", "ofAll", percent),
];
const HASHED_COLUMNS = [
  { title: "Rows", value: (line) => line.rows, text: (line) => whole(line.rows) },
  figureColumn("Lookups displaced", "displaced", percent),
];

export function createSizingPanel() {
  const charts = ["rv-served", "rv-displaced"].map((name) => createChart(`rv-small ${name}`));
  const lists = [createList("rv-needed", NEEDED_COLUMNS), createList("rv-hashed", HASHED_COLUMNS)];
  const served = section("Give rows to the most frequent ids", charts[0].node);
  const hashed = section("Or hash all ids into fewer rows", charts[1].node);

  async function draw({ Plotly, frame, table }) {
    const { sizes } = table.detail ?? {};
    const { exact, touched } = table;
    const reason = absence(frame, table) || (sizes ? "" : "No id is in this table's range.");
    served.remark(
      !reason && `Of ${about(exact, counted(touched, "id"))}, ${about(exact, whole(sizes.once))} came only once.`,
      !reason && "The more such ids, the more new ones are to come.",
    );
    hashed.remark(
      !reason && "A lookup is displaced when a more frequent id has its row. ≈ For a random hash; run.collisions tries yours.",
    );
    const needed = reason ? [] : sizes.needed.map((rows, at) => ({ share: sizes.percent[at], rows, ofAll: rows / touched, exact }));
    lists[0].show(needed);
    lists[1].show(reason ? [] : sizes.hashed.map((rows, at) => ({ rows, displaced: sizes.displaced[at] })));
    if (reason) return charts.forEach((chart) => chart.say(reason));
    await charts[0].draw(Plotly, "served", table.index, [{ x: sizes.kept, y: sizes.served, meta: [exact ? "" : "≈"] }]);
    await charts[1].draw(Plotly, "displaced", table.index, [{ x: sizes.hashed, y: sizes.displaced, meta: ["≈"] }]);
  }

  const parts = [served.node, section("Rows that serve", lists[0].node).node, hashed.node];
  return { node: box("rv-panel rv-beside", ...parts, section("Sizes to choose from", lists[1].node).node), charts, draw };
}
