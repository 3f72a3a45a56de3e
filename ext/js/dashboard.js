// The dashboard. It knows nothing of Jupyter: its host gives it frames and plotly.js.

import { createAccessPanel } from "./access.js";
import { createCachePanel } from "./cache.js";
import { createChangesPanel } from "./changes.js";
import { box, chooser, element, setChildren, setText, withCode } from "./dom.js";
import { createDriftPanel } from "./drift.js";
import { createDrill } from "./drill.js";
import { createFindings } from "./findings.js";
import { holdFocus, keepKeys } from "./focus.js";
import { counted, whole } from "./format.js";
import { decodeFrame } from "./frame.js";
import { createFreshness } from "./freshness.js";
import { createHealthPanel } from "./health.js";
import { lendPlotlyStyle } from "./library.js";
import { createOverview } from "./overview.js";
import { createRanksPanel } from "./ranks.js";
import { createSizingPanel } from "./sizing.js";
import { createStridesPanel } from "./strides.js";
import { isDark, watchTheme } from "./theme.js";
import { createTimelinePanel } from "./timeline.js";

const TABS = {
  access: "Accessed rows",
  strides: "Strides",
  timeline: "Timeline",
  drift: "Drift",
  health: "Health",
  sizing: "Sizing",
  cache: "Cache",
  ranks: "Ranks",
};

/** The tabs that have something to show. A profile has no weights, and a diff has nothing else. */
function tabsOf({ isDiff, tables, ranks }) {
  const weights = ["drift", "health"];
  const lacking = [...(tables.some(({ dim }) => dim) ? ["sizing"] : weights), ...(ranks ? [] : ["ranks"])];
  return isDiff ? weights : Object.keys(TABS).filter((tab) => !lacking.includes(tab));
}

/** Why a table that has had lookups has no charts. */
function leftOut(kernel) {
  if (!kernel) return "Left out to keep this file small.";
  if (kernel.state !== "open") return "This table's charts were not sent, and there is no kernel to ask.";
  if (kernel.whileBusy) return "Loading this table…";
  return "Loading this table… While a cell runs, this front end gets the tables in turn.";
}

/**
 * Draws into `host`. `plotly` is a promise of plotly.js, and `kernel`, if any, is described in
 * link.js. The result's `update` takes the traits of recviz/view/_widget.py, and `adopt` another
 * view's choice. Its `onShow`, if set, is called when the first frame is on the page.
 */
export function mountDashboard(host, { plotly, kernel }) {
  const choice = kernel?.choice ?? null;
  const state = { tab: "access", table: choice?.table ?? null, choice, row: null };
  const findings = createFindings(change);
  const drill = createDrill(change, kernel);
  const overview = createOverview(change);
  const panels = {
    access: createAccessPanel(change),
    strides: createStridesPanel(change),
    timeline: createTimelinePanel(change),
    drift: createDriftPanel(change),
    changes: createChangesPanel(),
    health: createHealthPanel(),
    sizing: createSizingPanel(),
    cache: createCachePanel(),
    ranks: createRanksPanel(change),
  };
  const tabs = chooser("rv-tabs", TABS, (tab) => change({ tab }));
  const picker = element("select", { onchange: () => change({ table: picker.selectedIndex }) });
  const [totals, notes] = [box("rv-totals"), box("rv-notes")];
  const freshness = createFreshness(kernel);
  const stage = box("rv-stage");
  const waiting = box("rv-message rv-waiting");
  const age = box("rv-age");
  const controls = box("rv-controls", tabs.node, age, element("label", {}, "Table", picker));
  const content = box("", findings.node, overview.node, controls, stage, drill.node);
  waiting.hidden = content.hidden = true;
  const root = box(
    "recviz",
    box("rv-header", element("strong", {}, "recviz"), freshness.badge, freshness.since, totals, overview.filter),
    notes,
    waiting,
    content,
  );
  keepKeys(root);
  // It comes with the script, since marimo loses a widget's own style when the page is reloaded.
  const style = element("style", { textContent: STYLE });
  host.append(style, root);

  let [unread, read] = [null, null];
  let [stale, drawing, failure] = [false, false, null];

  // By table and tab: the latest charts that any frame has had. Those with no `tab` are for all.
  const details = new Map();

  function keepDetails(frame, fresh) {
    frame.tables.forEach((table, index) => {
      table.index = index;
      const byTab = details.get(table.fullName) ?? new Map();
      details.set(table.fullName, byTab);
      for (const [tab, detail] of byTab) {
        detail.current = false;
        // After a reset or a restart, what was kept is of another run.
        if (detail.steps > frame.steps || detail.lookups > table.lookups) byTab.delete(tab);
      }
    });
    for (const detail of fresh) {
      const byTab = details.get(frame.tables[detail.table].fullName);
      for (const tab of detail.tab ? [detail.tab] : Object.keys(TABS)) byTab.set(tab, { ...detail, current: true });
    }
  }

  function detailOf(table, tab) {
    const detail = details.get(table.fullName).get(tab);
    if (!detail?.lookups) return table.lookups ? undefined : detail;
    // The kernel sends the charts that it keeps up with every frame.
    return { ...detail, behind: !detail.current && detail.lookups < table.lookups };
  }

  async function draw() {
    root.classList.toggle("rv-dark", isDark(host));
    if (unread) {
      const bytes = unread;
      unread = null;
      const [frame, ...fresh] = await decodeFrame(bytes);
      state.frame = frame;
      keepDetails(frame, fresh);
    }
    const { frame } = state;
    freshness.draw(state);
    setText(waiting, freshness.note() ?? state.message ?? "");
    waiting.hidden = Boolean(frame) || !waiting.textContent;
    content.hidden = !frame;
    if (!frame) return;
    Object.assign(frame, { offline: kernel?.state !== "open", leftOut: leftOut(kernel) });
    const activity = (table) => table.lookups ?? table.changed;
    const busiest = frame.tables.reduce((a, b) => (activity(b) > activity(a) ? b : a));
    if (busiest.lookups) state.table ??= busiest.index;
    const table = frame.tables[state.table] ?? busiest;
    const [tables, total] = [frame.tables.length, frame.tables.reduce((sum, each) => sum + activity(each), 0)];
    const counts = frame.isDiff ? { table: tables, "changed row": total } : { step: frame.steps, table: tables, lookup: total };
    if (frame.ranks) counts.rank = frame.ranks.status.length;
    const offered = tabsOf(frame);
    if (!offered.includes(state.tab)) state.tab = offered[0];
    table.detail = detailOf(table, state.tab);
    for (const tab of tabs.node.children) tab.hidden = !offered.includes(tab.value);
    const sides = frame.sides ? [frame.sides.join(" → ")] : [];
    setText(totals, [...sides, ...Object.entries(counts).map(([noun, n]) => counted(n, noun))].join(" · "));
    showNotes();
    setChildren(picker, frame.tables.map(({ name }) => name), (name) => new Option(name, name));
    if (picker.selectedIndex !== table.index) picker.selectedIndex = table.index;
    tabs.press(state.tab);
    setText(age, table.detail?.behind ? `As of step ${whole(table.detail.steps - 1)}` : "");
    const panel = panels[frame.isDiff && state.tab === "drift" ? "changes" : state.tab];
    if (stage.firstChild !== panel.node) stage.replaceChildren(panel.node);
    if (table.lookups || state.table != null) kernel?.look(table.index, state.tab);
    overview.draw({ ...state, table });
    findings.node.hidden = Boolean(frame.isDiff);
    if (!frame.isDiff) findings.draw(state);
    drill.node.hidden = frame.isDiff || !["access", "drift"].includes(state.tab);
    const { reveal, row, choice } = state;
    state.reveal = null;
    await drill.draw({ ...state, table });
    await panel.draw({ ...state, table });
    if (reveal) {
      const rows = reveal === "row" || row != null ? drill.detail : choice && drill.results;
      (rows || stage).scrollIntoView({ block: "nearest" });
    }
    if (!root.isConnected) return;
    if (state.Plotly) lendPlotlyStyle(root);
    dashboard.onShow?.();
    dashboard.onShow = null;
  }

  function showNotes() {
    const own = state.frame ? [freshness.note() ?? state.message, ...state.frame.notes] : [];
    setChildren(notes, [failure, ...own].filter(Boolean), (note) => box("", ...withCode(note)));
  }

  function fail(error) {
    console.error(error);
    failure = `The dashboard could not draw (${error}). Reload the page to try again.`;
    showNotes();
  }

  /** Changes coalesce: a slow browser skips frames, and always ends on the latest. */
  async function change(changes, adopted = false) {
    if ((changes.table ?? state.table) !== state.table) {
      changes = { choice: null, row: null, step: null, ...changes };
    }
    const chosen = "choice" in changes && changes.choice !== state.choice;
    Object.assign(state, changes);
    // Told at once, so that a cell run straight afterwards reads this selection.
    if (chosen && !adopted) kernel?.select(state.choice);
    stale = true;
    if (drawing) return;
    drawing = true;
    while (stale) {
      stale = false;
      const keepFocus = holdFocus(root);
      await draw().catch(fail);
      keepFocus();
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

  const dashboard = {
    update(bytes, status, message, fromLog) {
      if (bytes?.byteLength && bytes !== read) unread = read = bytes;
      change({ status, message, fromLog });
    },
    adopt(choice) {
      if (choice !== state.choice) change({ choice, table: choice?.table ?? state.table }, true);
    },
    destroy() {
      freshness.stop();
      resizing.disconnect();
      stopWatching();
      drill.stop();
      for (const { charts } of [drill, ...Object.values(panels)]) charts.forEach((c) => c.destroy());
      root.remove();
      style.remove();
    },
  };
  return dashboard;
}
