// Loads plotly.js from its gzipped source, and leaves the page's own copy alone.

import { inflate } from "./frame.js";

/** plotly.js puts its style in the document's head, which does not reach into marimo's outputs. */
export function lendPlotlyStyle(node) {
  const rules = document.getElementById("plotly.js-style-global")?.sheet.cssRules ?? [];
  if (node.getRootNode() === document || node.querySelector(":scope > style")) return;
  const textContent = [...rules].map((rule) => rule.cssText).join("\n");
  node.append(Object.assign(document.createElement("style"), { textContent }));
}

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
