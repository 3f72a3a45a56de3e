// The adapter between anywidget and the dashboard. recviz/widgets/_widget.py is its other end.

import { mountDashboard } from "./dashboard.js";
import { inflate } from "./frame.js";

const PAGE_PLOTLY = Symbol.for("recviz.plotly");

async function fetchPlotly(model) {
  try {
    return (await model.widget_manager.get_model(model.get("library"))).get("plotly");
  } catch {
    // This front end keeps widgets apart. The kernel answers once no cell is running.
    return new Promise((resolve) => {
      model.on("msg:custom", (message, [bytes]) => message.here === "plotly" && resolve(bytes));
      model.send({ need: "plotly" });
    });
  }
}

async function importPlotly(model) {
  const source = await inflate(await fetchPlotly(model), "gzip");
  // Posing as CommonJS keeps plotly.js away from any AMD loader on the page.
  const parts = ["const module = {exports: {}}; let define;\n", source, "\nexport { module };"];
  const url = URL.createObjectURL(new Blob(parts, { type: "text/javascript" }));
  const theirs = globalThis.Plotly;
  try {
    return (await import(url)).module.exports;
  } finally {
    globalThis.Plotly = theirs;
    URL.revokeObjectURL(url);
  }
}

function sharedPlotly(model) {
  return (globalThis[PAGE_PLOTLY] ??= importPlotly(model).catch((error) => {
    delete globalThis[PAGE_PLOTLY];
    throw error;
  }));
}

export default {
  render({ model, el }) {
    let asked = null;
    function onFocus(index) {
      // Asking once keeps two views of one widget from taking the focus in turns for ever.
      if (asked === index) return;
      model.set("focus", (asked = index));
      model.save_changes();
    }
    const dashboard = mountDashboard(el, { plotly: sharedPlotly(model), onFocus });
    const update = () => dashboard.update(model.get("frame"), model.get("status"));
    model.on("change:frame", update);
    model.on("change:status", update);
    update();
    return dashboard.destroy;
  },
};
