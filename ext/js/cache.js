// The panel of the cache curve, with the sizes that reach some round hit rates.

import { absence, createChart } from "./chart.js";
import { box, section } from "./dom.js";
import { about, bytes, percent, whole } from "./format.js";
import { createList, figureColumn } from "./list.js";

const TARGETS = [0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99];

const SIZE_COLUMNS = [
  figureColumn("Hit rate", "rate", percent),
  figureColumn("Rows", "rows", whole),
  figureColumn("Of table", "share", percent),
  { ...figureColumn("Weights", "size", bytes), when: (line) => line.size },
];

/** The first plotted size to reach each target, and the best rate, so none is interpolated. */
function sizings({ rows, hitRate, rowBytes, exact }, table) {
  const firsts = [...TARGETS, hitRate.at(-1)].map((least) => hitRate.findIndex((r) => r >= least));
  return [...new Set(firsts.filter((at) => at > 0))].map((at) => ({
    rate: hitRate[at],
    rows: rows[at],
    share: rows[at] / table.rows,
    size: rows[at] * rowBytes,
    exact,
  }));
}

export function createCachePanel() {
  const chart = createChart("rv-cache");
  const list = createList("rv-sizes", SIZE_COLUMNS);
  const curve = section("Hit rate of an LRU cache", chart.node);
  const sizes = section("Sizes to choose from", list.node);

  async function draw({ Plotly, frame, table }) {
    const cache = table.detail?.cache;
    const reason = absence(frame, table) || (cache ? "" : "No lookups were traced.");
    list.show(reason ? [] : sizings(cache, table));
    curve.remark(
      cache && `Over each step's distinct rows, in steps ${cache.steps.map(whole).join("–")}.`,
      cache?.exact === false && "≈ From a sample of the rows; run.cache_curve is closer.",
    );
    sizes.remark(
      cache && `A step reads ${about(cache.exact, whole(cache.rowsPerStep))} distinct rows.`,
      cache && "First lookups miss at any size.",
    );
    if (reason) return chart.say(reason);
    const customdata = cache.rows.map((rows) => rows / table.rows);
    const trace = { x: cache.rows, y: cache.hitRate, customdata, meta: [cache.exact ? "" : "≈"] };
    await chart.draw(Plotly, "cache", table.index, [trace]);
  }

  return { node: box("rv-panel rv-beside", curve.node, sizes.node), charts: [chart], draw };
}
