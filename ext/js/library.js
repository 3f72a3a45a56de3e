// Loads plotly.js from its gzipped source, and leaves the page's own copy alone.

import { inflate } from "./frame.js";

export async function importPlotly(gzipped) {
  const source = await inflate(await gzipped, "gzip");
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
