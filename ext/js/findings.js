// The strip of findings. Clicking one shows its evidence; muting hides its kind in this view.

import { box, element, setText, withCode } from "./dom.js";
import { counted } from "./format.js";

const SEVERITY_MARKS = { error: "✖ Error", warning: "▲ Warning", info: "○ Info" };
const SEVERITY_NOUNS = { error: "error", warning: "warning", info: "suggestion" };
const FOLDED_LINES = 3;

function fillFinding({ firstChild: line, lastChild: mute }, { kind, severity, evidence, message }) {
  Object.assign(mute, { kind, title: `Hide ${kind} findings here. For good: %recviz --mute ${kind}, or track(mute="${kind}")` });
  Object.assign(line, { evidence, disabled: !evidence, title: evidence ? "Show the evidence" : "" });
  line.dataset.severity = severity;
  setText(line.firstChild, SEVERITY_MARKS[severity]);
  if (line.message === message) return;
  line.message = message;
  line.lastChild.replaceChildren(...withCode(message));
}

/** It says how far it has looked, where that is not at every touched row. */
function allClear({ tables }, status) {
  const isSampled = tables.some(({ dim, sampled }) => dim && sampled);
  return `✓ No warnings${isSampled ? " in the sampled rows" : ""}${status === "live" ? " so far" : ""}`;
}

export function createFindings(change) {
  const found = box("rv-found");
  const tally = element("span");
  const toggle = element("button", { type: "button", className: "rv-link" });
  const unmute = element("button", { type: "button", className: "rv-link" }, "Unmute");
  unmute.onclick = () => (muted.clear(), change({}));
  const footer = box("rv-tally", tally, toggle, unmute);
  const muted = new Set();

  // Lines are kept from frame to frame, or a click in progress would be lost.
  function addLine() {
    const properties = { type: "button", className: "rv-finding" };
    const line = element("button", properties, element("strong"), element("span"));
    line.onclick = () => change({ ...line.evidence, reveal: "evidence" });
    const mute = element("button", { type: "button", className: "rv-mute" }, "Mute");
    mute.onclick = () => (muted.add(mute.kind), change({}));
    return found.appendChild(box("rv-finding-line", line, mute));
  }

  function draw({ frame, status, unfolded }) {
    const counts = { ...frame.findings.counts };
    const lines = frame.findings.lines.filter(({ kind }) => !muted.has(kind));
    const hidden = frame.findings.lines.filter(({ kind }) => muted.has(kind));
    for (const { severity } of hidden) if (!--counts[severity]) delete counts[severity];
    const grave = (counts.error ?? 0) + (counts.warning ?? 0);
    const total = grave + (counts.info ?? 0);
    // Suggestions stay folded, so that a healthy run takes one line.
    const folded = Math.min(grave, FOLDED_LINES);
    const shown = unfolded ? lines : lines.slice(0, folded);
    while (found.children.length > shown.length) found.lastChild.remove();
    shown.forEach((finding, at) => fillFinding(found.children[at] ?? addLine(), finding));
    const parts = Object.entries(counts).map(([kind, n]) => counted(n, SEVERITY_NOUNS[kind]));
    if (hidden.length) parts.push(`${hidden.length} muted`);
    const isWell = !grave && !frame.troubled && status !== "stalled";
    if (isWell && hidden.every(({ severity }) => severity === "info")) parts.unshift(allClear(frame, status));
    unmute.hidden = !hidden.length;
    if (unfolded && total > lines.length) parts.push("the rest are in run.findings()");
    setText(tally, parts.join(" · "));
    setText(toggle, unfolded ? "Show fewer" : folded ? "Show all" : "Show");
    toggle.hidden = total === folded;
    toggle.setAttribute("aria-expanded", Boolean(unfolded));
    toggle.onclick = () => change({ unfolded: !unfolded });
    footer.hidden = !frame.steps || !parts.length || (grave > 0 && total === folded && !hidden.length);
  }

  return { node: box("rv-findings", found, footer), draw };
}
