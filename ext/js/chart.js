// One plotly chart: a description from CHARTS (recviz/view), data, and the theme.

import { box, setText } from "./dom.js";
import { whole } from "./format.js";

// Milliseconds within which a second click makes a double one.
const DOUBLE_CLICK = 350;

const PLOTLY_CONFIG = {
  displaylogo: false,
  typesetMath: false,
  showTips: false,
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
  doubleClick: "autosize",
  doubleClickDelay: DOUBLE_CLICK,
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

/** The shapes that mark the step that a finding names, if it names one. */
export function stepMark(step, steps, labelled = true) {
  if (step == null) return [];
  // The label goes on the side that has room for it.
  const xanchor = step < steps / 2 ? "left" : "right";
  const label = { text: ` step ${whole(step)} `, textposition: "end", textangle: 0, xanchor, yanchor: "top" };
  const line = { color: "#ff4f9a", width: 2, dash: "dash" };
  const font = { color: line.color };
  const shape = { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line };
  return [labelled ? { ...shape, label: { ...label, font } } : shape];
}

/** What an axis of so many steps needs: times where the frame has them, and whole numbers. */
export const stepAxis = (frame, steps) => (frame.timeAxis?.tickvals ? frame.timeAxis : steps < 8 ? { dtick: 1 } : {});

/** With `onBox(x, y)`, dragging selects two rising ranges. `onPoint(point)` takes clicks. */
export function createChart(className, { onBox, onPoint } = {}) {
  const plot = box("rv-plot");
  const message = box("rv-message");
  let library = null;
  let listening = false;
  let released = null;
  let [pressedAt, isDouble, picking] = [-Infinity, false, null];
  let [unzooms, drawAgain] = [0, null];

  // A double click undoes the zoom, so a click picks a point only when no second has come.
  function press({ timeStamp, target }) {
    if (target.closest(".modebar")) return;
    [isDouble, pressedAt] = [timeStamp - pressedAt < DOUBLE_CLICK, timeStamp];
    if (!isDouble) return;
    clearTimeout(picking);
    // While dragging selects, plotly leaves the zoom alone.
    if (plot.layout.dragmode === "select") (unzooms++, drawAgain());
  }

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
    if (onBox) plot.addEventListener("pointerdown", hold, true);
    plot.addEventListener("pointerdown", press, true);
    plot.on("plotly_click", ({ points }) => {
      clearTimeout(picking);
      if (onPoint && !isDouble) picking = setTimeout(onPoint, DOUBLE_CLICK, points[0]);
    });
    if (!onBox) return;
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

  const chart = {
    node: box(`rv-chart ${className}`, plot, message),
    say,
    /** `traces` add to those of CHARTS[name]. The user's zoom lasts until `subject` changes. */
    async draw(Plotly, name, subject, traces, axes = {}) {
      if (!Plotly) return say("Loading plotly.js…");
      await released;
      if (!plot.clientWidth) return;
      [library, drawAgain] = [Plotly, () => chart.draw(Plotly, name, subject, traces, axes)];
      const { data, layout } = structuredClone(CHARTS[name]);
      for (const [key, more] of Object.entries(axes)) {
        layout[key] = key in layout ? { ...layout[key], ...more } : more;
      }
      // By default, a flat drag takes the whole height.
      if (onBox) Object.assign(layout, { dragmode: "select", selectdirection: "d" });
      await Plotly.react(
        plot,
        data.map((trace, index) => ({ ...trace, ...traces[index] })),
        {
          ...layout,
          template: { layout: themed(plot) },
          uirevision: `${name} ${subject} ${unzooms}`,
          width: plot.clientWidth,
          height: plot.clientHeight,
        },
        onBox ? SELECTING_CONFIG : PLOTLY_CONFIG,
      );
      if (!listening) listen();
      say("");
    },
    destroy: () => (clearTimeout(picking), library?.purge(plot)),
  };
  return chart;
}

/** Why a table has nothing to draw, or "" if it has. */
export function absence(frame, table) {
  if (frame.isDiff) return table.detail ? "" : "Left out to keep this small. Give diff this table alone, as tables=.";
  if (!frame.steps) return "Waiting for the first step. Call the model to begin.";
  if (!table.lookups && table.direct) return "The model reads this table directly, with no lookups.";
  if (!table.lookups && !table.complete) return "This table's lookups are not here. See the notes above.";
  if (!table.lookups) return "This table has had no lookups yet.";
  return table.detail ? "" : frame.leftOut;
}
