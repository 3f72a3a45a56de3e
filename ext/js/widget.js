// The adapter between anywidget and the dashboard.

import { mountDashboard } from "./dashboard.js";
import { importPlotly } from "./library.js";
import { connect } from "./link.js";

const PAGE_PLOTLY = Symbol.for("recviz.plotly");

async function fetchPlotly(model) {
  try {
    return (await model.widget_manager.get_model(model.get("library"))).get("plotly");
  } catch {
    // This front end keeps widgets apart. The kernel answers once no cell is running.
    return new Promise((resolve) => {
      model.on("msg:custom", (message, bytes) => message.here === "plotly" && resolve(bytes[0]));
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

/** Run All leaves a notebook at its last cell, where nothing happens until training is over. */
function comeIntoView(el) {
  const cell = el.closest(".jp-Cell");
  const notebook = cell?.closest(".jp-Notebook.jp-mod-commandMode");
  const last = notebook && [...notebook.querySelectorAll(".jp-Cell")].at(-1);
  const prompts = notebook ? [...notebook.querySelectorAll(".jp-InputPrompt")] : [];
  const running = prompts.some(({ textContent }) => textContent.includes("*"));
  if (running && last?.matches(".jp-mod-active")) el.scrollIntoView({ block: "start" });
}

export default {
  render({ model, el }) {
    const traits = ["frame", "status", "message", "from_log"];
    const update = () => dashboard.update(...traits.map((name) => model.get(name)));
    const kernel = connect(model, { onChange: update, onChoice: (rows) => dashboard.adopt(rows) });
    const dashboard = mountDashboard(el, { plotly: sharedPlotly(model), kernel });
    for (const name of traits) model.on(`change:${name}`, update);
    update();
    if (model.get("status") === "live") dashboard.onShow = () => comeIntoView(el);
    return () => (kernel.close(), dashboard.destroy());
  },
};
