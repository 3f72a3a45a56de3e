// The badge, and how old the picture is whenever it is not fresh.

import { box, setText } from "./dom.js";

// Seconds with no step after which "live" would mislead: at least this, and this many steps' worth.
const [QUIET, QUIET_STEPS] = [5, 3];
const LINK_BADGES = { gone: "kernel gone", away: "disconnected" };
const LINK_NOTES = {
  gone: "The kernel was restarted or shut down. This is the last that it sent.",
  away: "The connection to the kernel is lost. This is the last that it sent.",
};

function duration(seconds) {
  const units = [[2 * 86400, 86400, "days"], [2 * 3600, 3600, "h"], [120, 60, "min"], [0, 1, "s"]];
  const [, length, unit] = units.find(([from]) => Math.max(0, seconds) >= from);
  return `${Math.floor(Math.max(0, seconds) / length)} ${unit}`;
}

function clock(time) {
  const date = new Date(time * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, { dateStyle: today ? undefined : "medium", timeStyle: "medium" });
}

export function createFreshness(kernel) {
  const [badge, since] = [box("rv-status"), box("rv-since")];
  // The last few frames' times, and how far this clock is ahead of the kernel's, at most.
  let [times, ahead, state] = [[], null, {}];

  function draw(next = state) {
    const { frame, status = "", fromLog } = (state = next);
    const [time, now] = [frame?.time, Date.now() / 1000];
    if (time && time !== times.at(-1)) {
      if (times.length && status === "live" && !fromLog) ahead = Math.min(ahead ?? Infinity, now - time);
      times = [...times.slice(-2), time];
    }
    const age = now - (ahead ?? 0) - time;
    const usual = times.length < 3 ? 0 : Math.min(times[1] - times[0], times[2] - times[1]);
    const quiet = Boolean(time) && age > Math.max(QUIET, QUIET_STEPS * usual);
    const idle = status === "live" && quiet && !fromLog;
    const shown = LINK_BADGES[kernel?.state] ?? (idle ? "idle" : status);
    setText(badge, (badge.dataset.status = shown));
    const event = !frame?.steps ? "Attached" : fromLog ? "Last step in the log" : "Last step";
    const fresh = !time || !kernel || (shown === "live" && !quiet);
    setText(since, fresh ? "" : `${event} ${duration(age)} ago, at ${clock(now - age)}`);
  }

  const timer = setInterval(draw, 1000);
  return { badge, since, draw, note: () => LINK_NOTES[kernel?.state], stop: () => clearInterval(timer) };
}
