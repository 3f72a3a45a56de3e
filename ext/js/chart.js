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

const SELECTING_CONFIG = {
  ...PLOTLY_CONFIG,
  modeBarButtons: [["select2d", ...PLOTLY_CONFIG.modeBarButtons[0]]],
};

/** The layout that outlines a selected box, in the data's units. */
export function outline(x, y) {
  const line = { color: "#ff4f9a", width: 2 };
  const shape = { type: "rect", x0: x[0], x1: x[1], y0: y[0], y1: y[1], line };
  return { shapes: [{ ...shape, fillcolor: "rgba(255,79,154,0.12)" }] };
}

/** With `onBox(x, y)`, dragging selects two rising ranges. `onPoint(point)` takes clicks. */
export function createChart(className, { onBox, onPoint } = {}) {
  const plot = box("rv-plot");
  const message = box("rv-message");
  let library = null;
  let listening = false;
  let released = null;

  // A frame drawn in the middle of a drag would end it.
  function hold({ button }) {
    if (button) return;
    released = new Promise((resolve) => {
      const over = new AbortController();
      const end = () => (over.abort(), setTimeout(resolve));
      for (const name of ["pointerup", "pointercancel", "blur"]) {
        window.addEventListener(name, end, { signal: over.signal });
      }
    });
  }

  function listen() {
    listening = true;
    if (onPoint) plot.on("plotly_click", ({ points }) => onPoint(points[0]));
    if (!onBox) return;
    plot.addEventListener("pointerdown", hold, true);
    plot.on("plotly_selected", (event) => {
      const rising = (ends) => [Math.min(...ends), Math.max(...ends)];
      if (!event?.range) return;
      onBox(rising(event.range.x), rising(event.range.y));
      // The box is drawn from the dashboard's state, so plotly's own must go.
      setTimeout(() => library.update(plot, { selectedpoints: null }, { selections: [] }));
    });
  }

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
      await released;
      if (!plot.clientWidth) return;
      library = Plotly;
      const { data, layout } = structuredClone(CHARTS[name]);
      for (const [key, more] of Object.entries(axes)) {
        layout[key] = key in layout ? { ...layout[key], ...more } : more;
      }
      if (onBox) layout.dragmode = "select";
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
        onBox ? SELECTING_CONFIG : PLOTLY_CONFIG,
      );
      if (!listening) listen();
      say("");
    },
    destroy: () => library?.purge(plot),
  };
}

/** Why a table has nothing to draw, or "" if it has. */
export function absence(frame, table) {
  if (!frame.steps) return "Waiting for the first step. Call the model to begin.";
  if (!table.lookups && table.direct) return "The model reads this table directly, with no lookups.";
  if (!table.lookups) return "This table has had no lookups yet.";
  return table.detail ? "" : leftOut(frame);
}

export const leftOut = ({ offline }) =>
  offline ? "Left out to keep this file small." : "Loading this table…";
