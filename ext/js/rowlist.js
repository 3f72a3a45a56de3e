// A list of single rows of a table, with their labels.

import { measure, whole } from "./format.js";
import { createList } from "./list.js";

const ROW_COLUMNS = [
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
];

export const createRowList = (className) => createList(`rv-rows ${className}`, ROW_COLUMNS);
