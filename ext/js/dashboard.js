// The dashboard. It knows nothing of Jupyter: its host gives it frames and plotly.js.

import { createAccessPanel } from "./access.js";
import { createCachePanel } from "./cache.js";
import { box, chooser, element, setText } from "./dom.js";
import { createDriftPanel } from "./drift.js";
import { createDrill } from "./drill.js";
import { createFindings } from "./findings.js";
import { counted, whole } from "./format.js";
import { decodeFrame } from "./frame.js";
import { createOverview } from "./overview.js";
import { createRanksPanel } from "./ranks.js";
import { createStridesPanel } from "./strides.js";
import { isDark, watchTheme } from "./theme.js";

const TABS = {
  access: "Accessed rows",
  strides: "Strides",
  drift: "Drift",
  cache: "Cache",
  ranks: "Ranks",
};

function setChildren(parent, texts, create) {
  const same = (text, index) => parent.children[index].textContent === text;
  if (parent.children.length === texts.length && texts.every(same)) return;
  parent.replaceChildren(...texts.map(create));
}

/**
 * Draws into `host`. `plotly` is a promise of plotly.js, and `onLook(index)` asks for a table's
 * charts, where there is a kernel to ask. Returns {update(frameBytes, status, message),
 * destroy()}; the message says why there is no frame, or no newer one. `kernel`, if any, is described
 * in drill.js.
 */
export function mountDashboard(host, { plotly, onLook, kernel }) {
  const choice = kernel?.choice ?? null;
  const state = { tab: "access", table: choice?.table ?? null, choice, row: null };
  const findings = createFindings(change);
  const drill = createDrill(change, kernel);
  const overview = createOverview(change);
  const panels = {
    access: createAccessPanel(change),
    strides: createStridesPanel(change),
    drift: createDriftPanel(change),
    cache: createCachePanel(),
    ranks: createRanksPanel(change),
  };
  const tabs = chooser("rv-tabs", TABS, (tab) => change({ tab }));
  const picker = element("select", { onchange: () => change({ table: picker.selectedIndex }) });
  const [badge, totals, notes] = ["rv-status", "rv-totals", "rv-notes"].map((name) => box(name));
  const stage = box("rv-stage");
  const waiting = box("rv-message rv-waiting");
  const age = box("rv-age");
  const controls = box("rv-controls", tabs.node, age, element("label", {}, "Table", picker));
  const content = box("", findings.node, overview.node, controls, stage, drill.node);
  waiting.hidden = content.hidden = true;
  const root = box(
    "recviz",
    box("rv-header", element("strong", {}, "recviz"), badge, totals, overview.filter),
    notes,
    waiting,
    content,
  );
  // Keeps JupyterLab's shortcuts from acting on keys meant for the controls.
  root.dataset.lmSuppressShortcuts = "true";
  host.append(root);

  let unread = null;
  let [stale, drawing, failure] = [false, false, null];

  // By table: the latest charts that any frame has had.
  const details = new Map();

  function keepDetails(frame, fresh) {
    for (const detail of fresh) {
      details.set(frame.tables[detail.table].fullName, { ...detail, current: true });
    }
    frame.tables.forEach((table, index) => {
      const detail = details.get(table.fullName);
      // After a reset or a restart, what was kept is of another run.
      if (detail && (detail.steps > frame.steps || detail.lookups > table.lookups)) {
        details.delete(table.fullName);
      } else if (detail?.lookups) {
        // The kernel sends the charts that it keeps up with every frame.
        const behind = !detail.current && detail.lookups < table.lookups;
        table.detail = { ...detail, behind };
      } else if (!table.lookups) table.detail = detail;
      if (detail) detail.current = false;
      table.index = index;
    });
  }

  async function draw() {
    root.classList.toggle("rv-dark", isDark(host));
    if (unread) {
      const bytes = unread;
      unread = null;
      const [frame, ...fresh] = await decodeFrame(bytes);
      state.frame = Object.assign(frame, { offline: !onLook });
      keepDetails(frame, fresh);
    }
    const { frame } = state;
    setText(badge, (badge.dataset.status = state.status ?? ""));
    setText(waiting, state.message ?? "");
    waiting.hidden = Boolean(frame) || !state.message;
    content.hidden = !frame;
    if (!frame) return;
    const busiest = frame.tables.reduce((a, b) => (b.lookups > a.lookups ? b : a));
    if (busiest.lookups) state.table ??= busiest.index;
    const table = frame.tables[state.table] ?? busiest;
    const lookups = frame.tables.reduce((sum, each) => sum + each.lookups, 0);
    const counts = { step: frame.steps, table: frame.tables.length, lookup: lookups };
    if (frame.ranks) counts.rank = frame.ranks.status.length;
    else if (state.tab === "ranks") state.tab = "access";
    tabs.node.querySelector("[value=ranks]").hidden = !frame.ranks;
    setText(totals, Object.entries(counts).map(([noun, n]) => counted(n, noun)).join(" · "));
    showNotes();
    setChildren(picker, frame.tables.map(({ name }) => name), (name) => new Option(name, name));
    if (picker.selectedIndex !== table.index) picker.selectedIndex = table.index;
    tabs.press(state.tab);
    setText(age, table.detail?.behind ? `As of step ${whole(table.detail.steps - 1)}` : "");
    const panel = panels[state.tab];
    if (stage.firstChild !== panel.node) stage.replaceChildren(panel.node);
    if (table.lookups || state.table != null) onLook?.(table.index);
    overview.draw({ ...state, table });
    findings.draw(state);
    drill.node.hidden = !["access", "drift"].includes(state.tab);
    await drill.draw({ ...state, table });
    await panel.draw({ ...state, table });
  }

  function showNotes() {
    const all = [failure, state.frame && state.message, ...(state.frame?.notes ?? [])].filter(Boolean);
    setChildren(notes, all, (note) => box("", note));
  }

  function fail(error) {
    console.error(error);
    failure = `The dashboard could not draw (${error}). Reload the page to try again.`;
    showNotes();
  }

  /** Changes coalesce: a slow browser skips frames, and always ends on the latest. */
  async function change(changes) {
    if ((changes.table ?? state.table) !== state.table) {
      changes = { choice: null, row: null, ...changes };
    }
    // Told at once, so that a cell run straight afterwards reads this selection.
    if ("choice" in changes && changes.choice !== state.choice) kernel?.select(changes.choice);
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
    // JupyterLab hides the page for one frame as it changes theme, and hidden charts do not draw.
    if (isDark(host) !== root.classList.contains("rv-dark")) requestAnimationFrame(() => change({}));
  });
  plotly.then((Plotly) => change({ Plotly }), fail);

  return {
    update(bytes, status, message) {
      if (bytes?.byteLength) unread = bytes;
      change({ status, message });
    },
    destroy() {
      resizing.disconnect();
      stopWatching();
      drill.stop();
      for (const { charts } of [drill, ...Object.values(panels)]) charts.forEach((c) => c.destroy());
      root.remove();
    },
  };
}
