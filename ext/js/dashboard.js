// The dashboard. It knows nothing of Jupyter: its host gives it frames and plotly.js.

import { createAccessPanel } from "./access.js";
import { box, chooser, element, setText } from "./dom.js";
import { createDriftPanel } from "./drift.js";
import { counted } from "./format.js";
import { decodeFrame } from "./frame.js";
import { createOverview } from "./overview.js";
import { createStridesPanel } from "./strides.js";
import { isDark, watchTheme } from "./theme.js";

const TABS = { access: "Accessed rows", strides: "Strides", drift: "Drift" };

function setChildren(parent, texts, create) {
  const same = (text, index) => parent.children[index].textContent === text;
  if (parent.children.length === texts.length && texts.every(same)) return;
  parent.replaceChildren(...texts.map(create));
}

/**
 * Draws into `host`. `plotly` is a promise of plotly.js, and `onFocus(index)` asks for a table
 * in full detail. Returns {update(frameBytes, status), destroy()}.
 */
export function mountDashboard(host, { plotly, onFocus }) {
  const state = { tab: "access", table: null };
  const overview = createOverview(change);
  const panels = {
    access: createAccessPanel(change),
    strides: createStridesPanel(change),
    drift: createDriftPanel(change),
  };
  const tabs = chooser("rv-tabs", TABS, (tab) => change({ tab }));
  const picker = element("select", { onchange: () => change({ table: picker.selectedIndex }) });
  const [badge, totals, notes] = ["rv-status", "rv-totals", "rv-notes"].map((name) => box(name));
  const stage = box("rv-stage");
  const root = box(
    "recviz",
    box("rv-header", element("strong", {}, "recviz"), badge, totals, overview.filter),
    notes,
    overview.node,
    box("rv-controls", tabs.node, element("label", {}, "Table", picker)),
    stage,
  );
  // Keeps JupyterLab's shortcuts from acting on keys meant for the controls.
  root.dataset.lmSuppressShortcuts = "true";
  host.append(root);

  let unread = null;
  let [stale, drawing, failure] = [false, false, null];

  async function draw() {
    root.classList.toggle("rv-dark", isDark(host));
    if (unread) {
      const bytes = unread;
      unread = null;
      state.frame = await decodeFrame(bytes);
      state.frame.tables.forEach((table, index) => (table.index = index));
    }
    const { frame } = state;
    if (!frame) return;
    const busiest = frame.tables.reduce((a, b) => (b.lookups > a.lookups ? b : a));
    if (busiest.lookups) state.table ??= busiest.index;
    const table = frame.tables[state.table] ?? busiest;
    const lookups = frame.tables.reduce((sum, each) => sum + each.lookups, 0);
    const counts = { step: frame.steps, table: frame.tables.length, lookup: lookups };
    setText(totals, Object.entries(counts).map(([noun, n]) => counted(n, noun)).join(" · "));
    setText(badge, (badge.dataset.status = state.status));
    showNotes();
    setChildren(picker, frame.tables.map(({ name }) => name), (name) => new Option(name, name));
    if (picker.selectedIndex !== table.index) picker.selectedIndex = table.index;
    tabs.press(state.tab);
    const panel = panels[state.tab];
    if (stage.firstChild !== panel.node) stage.replaceChildren(panel.node);
    if (!table.full && table.lookups) onFocus(table.index);
    overview.draw({ ...state, table });
    await panel.draw({ ...state, table });
  }

  function showNotes() {
    const all = [failure, ...(state.frame?.notes ?? [])].filter(Boolean);
    setChildren(notes, all, (note) => box("", note));
  }

  function fail(error) {
    console.error(error);
    failure = `The dashboard could not draw (${error}). Reload the page to try again.`;
    showNotes();
  }

  /** Changes coalesce: a slow browser skips frames, and always ends on the latest. */
  async function change(changes) {
    Object.assign(state, changes);
    stale = true;
    if (drawing) return;
    drawing = true;
    while (stale) {
      stale = false;
      await draw().catch(fail);
    }
    drawing = false;
  }

  let width = 0;
  const resizing = new ResizeObserver(() => {
    if (width !== root.clientWidth) requestAnimationFrame(() => change({}));
    width = root.clientWidth;
  });
  resizing.observe(root);
  const stopWatching = watchTheme(() => {
    if (isDark(host) !== root.classList.contains("rv-dark")) change({});
  });
  plotly.then((Plotly) => change({ Plotly }), fail);

  return {
    update(bytes, status) {
      if (bytes?.byteLength) unread = bytes;
      change({ status });
    },
    destroy() {
      resizing.disconnect();
      stopWatching();
      Object.values(panels).forEach(({ charts }) => charts.forEach((chart) => chart.destroy()));
      root.remove();
    },
  };
}
