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

function kernelOf(model) {
  const view = Math.random().toString(36).slice(2);
  let serial = 0;
  let awaited = null;
  model.on("msg:custom", (message) => {
    if (awaited && message.answer === awaited.ask) awaited.onAnswer(message);
  });
  return {
    choice: model.get("choice"),
    select: (choice) => model.send({ select: choice, view, serial: ++serial }),
    ask(question, onAnswer) {
      awaited = { ask: `${view} ${++serial}`, onAnswer };
      model.send({ ...question, ask: awaited.ask });
    },
  };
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
    const kernel = kernelOf(model);
    const dashboard = mountDashboard(el, { plotly: sharedPlotly(model), onFocus, kernel });
    const traits = ["frame", "status", "message"];
    const update = () => dashboard.update(...traits.map((name) => model.get(name)));
    for (const name of traits) model.on(`change:${name}`, update);
    update();
    return dashboard.destroy;
  },
};
