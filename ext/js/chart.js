// One plotly chart: a description from CHARTS (recviz/plots/_charts.py), data, and the theme.

import { box, setText } from "./dom.js";

const PLOTLY_CONFIG = {
  displaylogo: false,
  typesetMath: false,
  showTips: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
  doubleClick: "autosize",
};

function themed(node) {
  const style = getComputedStyle(node);
  const colour = (name) => style.getPropertyValue(`--rv-${name}`).trim();
  const axis = {
    gridcolor: colour("line"),
    zerolinecolor: colour("line"),
    tickcolor: colour("line"),
    automargin: true,
    title: { standoff: 8 },
  };
  const hoverlabel = {
    bgcolor: colour("paper"),
    bordercolor: colour("line"),
    font: { color: colour("ink") },
  };
  return {
    font: { family: style.fontFamily, size: 11, color: colour("faint") },
    paper_bgcolor: colour("paper"),
    plot_bgcolor: colour("wash"),
    margin: { l: 52, r: 8, t: 24, b: 40 },
    modebar: { bgcolor: "rgba(0,0,0,0)", color: colour("faint"), activecolor: colour("ink") },
    hoverlabel,
    xaxis: axis,
    yaxis: axis,
  };
}

export function createChart(className) {
  const plot = box("rv-plot");
  const message = box("rv-message");
  let library = null;

  /** Puts a sentence in place of the chart. */
  function say(text) {
    setText(message, text);
    message.hidden = !text;
  }

  return {
    node: box(`rv-chart ${className}`, plot, message),
    say,
    /** `traces` add to those of CHARTS[name]. The user's zoom lasts until `subject` changes. */
    async draw(Plotly, name, subject, traces, axes = {}) {
      if (!Plotly) return say("Loading plotly.js…");
      if (!plot.clientWidth) return;
      library = Plotly;
      const { data, layout } = structuredClone(CHARTS[name]);
      for (const [axis, more] of Object.entries(axes)) Object.assign(layout[axis], more);
      await Plotly.react(
        plot,
        data.map((trace, index) => ({ ...trace, ...traces[index] })),
        {
          ...layout,
          template: { layout: themed(plot) },
          uirevision: `${name} ${subject}`,
          width: plot.clientWidth,
          height: plot.clientHeight,
        },
        PLOTLY_CONFIG,
      );
      say("");
    },
    destroy: () => library?.purge(plot),
  };
}

/** Why a table has nothing to draw, or "" if it has. */
export function absence(frame, table) {
  if (!frame.steps) return "Waiting for the first step. Call the model to begin.";
  if (!table.lookups) return "This table has had no lookups yet.";
  return table.detail ? "" : leftOut(frame);
}

export const leftOut = ({ offline }) =>
  offline ? "Left out to keep this file small." : "Loads when the kernel is idle.";

export function coarseness({ offline }, table) {
  if (table.full) return "";
  return `Reduced to fit many tables${offline ? "" : "; it sharpens when the kernel is idle"}.`;
}
