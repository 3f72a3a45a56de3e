// The panel of one feature's figures over windows of steps.

import { absence, createChart, stepAxis, stepMark } from "./chart.js";
import { box, element, section, setChildren, setText } from "./dom.js";
import { counted } from "./format.js";

export function createTimelinePanel(change) {
  const names = Object.keys(TITLES.timeline);
  const charts = names.map((name) => createChart(`rv-small rv-${name}`));
  const parts = names.map((name, at) => section(TITLES.timeline[name], charts[at].node));
  const picker = element("select", { onchange: () => change({ feature: picker.value, step: null }) });
  const [label, print] = [element("label", {}, "Feature", picker), box("rv-print")];

  async function draw({ Plotly, frame, table, feature: wanted }) {
    const every = table.detail?.timelines ?? [];
    const own = every.find(({ name }) => name === wanted || wanted?.startsWith(`${name} (call `)) ?? every[0];
    setChildren(picker, every.map(({ name }) => name), (name) => new Option(name, name));
    label.hidden = !own;
    if (!own) {
      setText(print, "");
      const reason = absence(frame, table) || "This run was saved before timelines were recorded.";
      return charts.forEach((chart) => chart.say(reason));
    }
    if (picker.value !== own.name) picker.value = own.name;
    const remarks = [
      `A window is ${counted(own.x[1], "step")}. A change in the first few may get no warning.`,
      `The first chart is a low estimate${own.evaluated ? ", and leaves out evaluation" : ""}.`,
      own.charts.shares[0].meta[0] && "≈ The first two come from a sample.",
    ];
    setText(print, remarks.filter(Boolean).join(" "));
    for (const [at, name] of names.entries()) {
      const traces = own.charts[name].map((trace) => ({ ...trace, x: own.x }));
      const shapes = own.shifts.flatMap((step) => stepMark(step, own.x.at(-1), !at));
      const layout = { xaxis: stepAxis(frame, own.x.at(-1)), shapes };
      await charts[at].draw(Plotly, name, `${table.index} ${own.name}`, traces, layout);
    }
  }

  const grid = box("rv-trio", ...parts.map(({ node }) => node));
  return { node: box("rv-panel", box("rv-lead", label, print), grid), charts, draw };
}
