// A list of single rows of a table, with their labels.

import { decimal, measure, whole } from "./format.js";
import { createList } from "./list.js";

// A row that turned heavy after memory ran short is known only from some step.
const late = (step, text) => (step == null ? text : `${text}*`);
const since = (step) => (step == null ? "" : `Measured from step ${whole(step)}`);
export const lateRemark = (lines) =>
  lines.some((line) => (line.countFrom ?? line.driftFrom) != null) &&
  "* Measured from when the row turned heavy. Click it for the step.";

/** Why some of these rows' figures are missing, if any are. */
export function unknownRemark(lines) {
  const mend = "More memory would keep more rows.";
  if (lines.some((line) => line.lookups == null)) {
    return `A row outside the sample has no figures, though it may have been looked up. ${mend}`;
  }
  if (!lines.some((line) => line.lookups && line.drift === null)) return "";
  return `A row has no drift if its first value was not kept, or its weights cannot be read now. ${mend}`;
}

export const ROW_COLUMNS = [
  { title: "Row", value: (line) => line.row, text: (line) => String(line.row) },
  {
    title: "Id",
    help: "The id that has this row",
    when: (line) => line.rawId,
    value: (line) => Number(line.rawId ?? -1),
    text: (line) => line.rawId ?? "",
  },
  { title: "Label", words: true, when: (line) => line.label, text: (line) => line.label ?? "" },
  {
    title: "Lookups",
    value: (line) => line.lookups,
    text: (line) => late(line.countFrom, whole(line.lookups)),
    tip: (line) => since(line.countFrom),
  },
  {
    title: "Drift",
    help: "L2 distance from the row's value when tracking began",
    when: (line) => "drift" in line,
    value: (line) => line.drift,
    text: (line) => late(line.driftFrom, measure(line.drift)),
    tip: (line) => since(line.driftFrom),
    alarm: (line) => typeof line.drift === "string",
  },
  {
    title: "× usual",
    help: "Its drift over the median drift of rows with about as many training lookups",
    when: (line) => line.ratio,
    value: (line) => line.ratio,
    text: (line) => decimal(line.ratio),
  },
  { title: "Field", words: true, when: (line) => line.field, text: (line) => line.field ?? "" },
];

/** Clicking a line opens that row's detail. */
export const createRowList = (className, change, columns = ROW_COLUMNS) =>
  createList(`rv-rows ${className}`, columns, ({ row }) => change({ row, reveal: "row" }));
