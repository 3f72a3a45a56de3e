// A list of single rows of a table, with their labels.

import { decimal, measure, whole } from "./format.js";
import { createList } from "./list.js";

export const ROW_COLUMNS = [
  { title: "Row", value: (line) => line.row, text: (line) => String(line.row) },
  { title: "Label", words: true, when: (line) => line.label, text: (line) => line.label ?? "" },
  { title: "Lookups", value: (line) => line.lookups, text: (line) => whole(line.lookups) },
  {
    title: "Drift",
    help: "L2 distance from the row's value when tracking began",
    value: (line) => line.drift,
    text: (line) => measure(line.drift),
    alarm: (line) => typeof line.drift === "string",
  },
  {
    title: "× usual",
    help: "Its drift over the median drift of rows with about as many training lookups",
    when: (line) => line.ratio,
    value: (line) => line.ratio,
    text: (line) => decimal(line.ratio),
  },
];

/** Clicking a line opens that row's detail. */
export const createRowList = (className, change, columns = ROW_COLUMNS) =>
  createList(`rv-rows ${className}`, columns, ({ row }) => change({ row }));
