// The panel of a table's health: its rows' norms, updates and directions, and its spectrum.

import { absence, createChart, stepAxis, stepMark } from "./chart.js";
import { box, section, setChildren, setText } from "./dom.js";
import { counted, whole } from "./format.js";

const GROUP_TEXTS = {
  hot: (rows) => `Hot: the ${counted(rows, "row")} with most lookups.`,
  rare: (rows) => `Rare: the other ${whole(rows)} touched, which may be little more than their random start.`,
  changed: (rows) => `${counted(rows, "row")} changed.`,
  unchanged: (rows) => `${counted(rows, "row")} did not change.`,
};

function groupsText({ all, ...groups }) {
  const texts = Object.entries(groups).map(([name, [rows]]) => GROUP_TEXTS[name](rows));
  return [...texts, all[1] < all[0] ? `≈ From ${whole(all[1])} of them.` : ""].join(" ");
}

/** One legend serves all six charts. */
function legendEntry(name, at) {
  const { color, dash } = [...CHARTS.update_ratio.data, CHARTS.norm_p50.data.at(-1)][at].line;
  const entry = box("", name);
  entry.style.setProperty("--rv-stroke", `2px ${{ dash: "dashed", dot: "dotted" }[dash] ?? "solid"} ${color}`);
  return entry;
}

export function createHealthPanel() {
  const names = Object.keys(TITLES.health);
  const charts = names.map((name) => createChart(`rv-small rv-${name}`));
  const parts = names.map((name, at) => section(TITLES.health[name], charts[at].node));
  const [legend, print] = [box("rv-legend"), box("rv-print")];

  async function draw({ Plotly, frame, table, step }) {
    const health = table.detail?.health;
    setText(print, health ? groupsText(health.groups) : "");
    const traces = health ? [...health.charts.update_ratio.data, health.charts.norm_p50.data.at(-1)] : [];
    setChildren(legend, traces.map(({ name }) => name), legendEntry);
    parts[1].entitle(frame.isDiff ? "Change ÷ norm" : TITLES.health.update_ratio);
    parts[5].entitle(frame.isDiff ? "Spectrum after" : TITLES.health.spectrum);
    if (!health) {
      const reason = absence(frame, table) || "This table's health was not measured.";
      return charts.forEach((chart) => chart.say(reason));
    }
    const { steps } = table.detail;
    for (const [at, name] of names.entries()) {
      const { data, yaxis } = health.charts[name];
      const overTime = { xaxis: stepAxis(frame, steps), shapes: stepMark(step, steps, false) };
      const layout = { yaxis, showlegend: false, ...(name === "spectrum" ? {} : overTime) };
      if (data.some(({ y }) => y.some((value) => value != null))) {
        await charts[at].draw(Plotly, name, `${table.index} ${yaxis.type}`, data, layout);
      } else if (name === "update_ratio") charts[at].say("No update has been measured yet.");
      else charts[at].say("This needs more whole rows than were read, or rows that differ.");
    }
  }

  const grid = box("rv-trio", ...parts.map(({ node }) => node));
  return { node: box("rv-panel", box("rv-lead", legend, print), grid), charts, draw };
}
