// Starts the dashboard in the file that recviz/view/_page.py writes.

import { mountDashboard } from "./dashboard.js";
import { importPlotly } from "./library.js";

function embedded(id) {
  const text = atob(document.getElementById(id).textContent);
  return new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
}

const offlineHost = { plotly: importPlotly(embedded("plotly")) };
mountDashboard(document.querySelector("main"), offlineHost).update(embedded("frame"), "snapshot");
