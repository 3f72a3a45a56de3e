// The panel of strides: a line per feature, and the chosen feature's distributions.

import { createChart } from "./chart.js";
import { box, section } from "./dom.js";
import { about, decimal, percent, whole } from "./format.js";
import { records } from "./frame.js";
import { createList } from "./list.js";
import { rankAxis } from "./ranks.js";

const leanStride = ({ stride, duplication }) => (duplication ? stride / duplication : null);
const saving = ({ duplication }) => (duplication ? 1 - 1 / duplication : null);
const saved = ({ stride, batch }) => (batch ? Math.max(0, 1 - stride / batch) : null);

const numeric = (title, help, value, format, more = {}) => ({
  title,
  help,
  value,
  text: (feature) => about(!more.sampled || feature.exact, format(value(feature))),
  ...more,
});
const times = (value) => (value == null ? "–" : `${decimal(value)}×`);

const FEATURE_COLUMNS = [
  { title: "Feature", words: true, text: (f) => f.name },
  { title: "Table", words: true, text: (f) => f.tableName, when: (f) => f.tableName !== f.name },
  numeric("Batch", "Mean examples in a batch", (f) => f.batch, whole, { when: saved }),
  numeric("Stride", "Mean bags in a batch", (f) => f.stride, whole),
  numeric("Saved", "Bags that a variable batch already leaves out", saved, percent, {
    when: saved,
    bar: saved,
  }),
  numeric("If deduplicated", "Mean distinct bags in a batch", leanStride, whole, { sampled: true }),
  numeric("Duplication", "Bags ÷ distinct bags", (f) => f.duplication, times, { sampled: true }),
  numeric("Would save", "Bags that deduplication would leave out", saving, percent, {
    sampled: true,
    bar: saving,
  }),
  numeric("Bag length", "Mean ids in a bag", (f) => f.length, decimal),
  numeric("Empty bags", "The share of bags with no id", (f) => f.empty, percent),
];

function barTrace({ width, ...columns }, noun) {
  const bars = records(columns);
  const total = columns.count.reduce((sum, count) => sum + count, 0);
  const span = ({ low, high }) => (low === high ? whole(low) : `${whole(low)}–${whole(high)}`);
  return {
    x: bars.map(({ start }) => start + (width - 1) / 2),
    y: bars.map(({ count }) => count / total),
    text: bars.map((bar) => `${noun} ${span(bar)}`),
    customdata: columns.count,
    width: width * 0.9,
  };
}

/** From 0, and never so short that one bar fills it or its ticks fall between whole numbers. */
function barAxis(...histograms) {
  const end = Math.max(4, ...histograms.map(({ start, width }) => (start.at(-1) ?? 0) + width));
  return { xaxis: { range: [-0.6, end * 1.02], ...(end < 10 && { dtick: 1 }) } };
}

function tailRemark({ start, high, width }) {
  const far = high.at(-1) >= start.at(-1) + width;
  return far ? `The last bar holds everything up to ${whole(high.at(-1))}.` : "";
}

function spreadTrace({ rank, least, mean, most }) {
  const [array, arrayminus] = [most, least].map((ends) => ends.map((y, i) => Math.abs(y - mean[i])));
  const few = rank.length <= 32;
  return {
    x: rank,
    y: mean,
    customdata: rank.map((_, i) => [least[i], most[i]]),
    error_y: { array, arrayminus, color: "#56b4e9", thickness: few ? 2 : 1, width: few ? 6 : 0 },
    marker: { color: "#0072b2", size: few ? 10 : 4 },
  };
}

export function createStridesPanel(change) {
  const list = createList("rv-features", FEATURE_COLUMNS, ({ table, name }) =>
    change({ table, feature: name }),
  );
  const charts = [createChart("rv-strides"), createChart("rv-lengths"), createChart("rv-spread")];
  const [strides, lengths, spread] = charts.map((chart) => section("", chart.node));
  let revealed = null;

  async function draw({ Plotly, frame, table, feature: wanted }) {
    const features = frame.features.map((f) => ({ ...f, tableName: frame.tables[f.table].name }));
    const own = features.filter((f) => f.table === table.index);
    const feature = own.find((f) => f.name === wanted || f.name.startsWith(`${wanted} (call `)) ?? own[0];
    const subject = `${table.index} ${feature?.name}`;
    list.node.hidden = !features.length;
    list.show(features, (f) => f === feature);
    if (revealed !== subject) list.reveal();
    revealed = subject;
    strides.entitle(feature ? `Strides of ${feature.name}` : "Strides");
    lengths.entitle(feature ? `Bag lengths of ${feature.name}` : "Bag lengths");
    spread.entitle(feature ? `Strides of ${feature.name} per rank` : "Strides per rank");
    spread.node.hidden = !frame.ranks;
    const detail = table.detail?.features[own.indexOf(feature)];
    spread.remark(detail && "The mean, with a line from the smallest to the largest.");
    const sampled = detail && !feature.exact;
    strides.remark(
      sampled && "≈ Deduplicated strides come from a sample of the batches.",
      detail && tailRemark(detail.strides),
    );
    lengths.remark(detail && tailRemark(detail.lengths));
    if (!detail) {
      const reason = feature ? frame.leftOut : "No batches yet.";
      return charts.forEach((chart) => chart.say(reason));
    }
    const both = [barTrace(detail.strides, "Stride"), barTrace(detail.distinct, "Deduplicated")];
    // Narrower, so that it does not hide the actual stride where the two are equal.
    both[1].width *= 0.6;
    await charts[0].draw(Plotly, "strides", subject, both, barAxis(detail.strides));
    const bags = [barTrace(detail.lengths, "Length")];
    await charts[1].draw(Plotly, "lengths", subject, bags, barAxis(detail.lengths));
    if (!frame.ranks) return;
    await charts[2].draw(Plotly, "spread", subject, [spreadTrace(detail.ranks)], rankAxis(frame));
  }

  const across = box("rv-across", strides.node, lengths.node, spread.node);
  return { node: box("rv-panel", list.node, across), charts, draw };
}
