// The adapter between anywidget and the dashboard. recviz/widgets/_widget.py is its other end.

import { mountDashboard } from "./dashboard.js";
import { importPlotly } from "./library.js";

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

function sharedPlotly(model) {
  return (globalThis[PAGE_PLOTLY] ??= importPlotly(fetchPlotly(model)).catch((error) => {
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
    const traits = ["frame", "status", "message"];
    const update = () => dashboard.update(...traits.map((name) => model.get(name)));
    for (const name of traits) model.on(`change:${name}`, update);
    update();
    return dashboard.destroy;
  },
};
