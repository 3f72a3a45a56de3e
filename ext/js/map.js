// The map of the hottest rows, as traces for CHARTS.map.

import { rowHover } from "./format.js";
import { records } from "./frame.js";

/** Returns a function from a table to traces. A line's `path` is [x, y] at the start, then now. */
export function createMapTracer() {
  let [subject, before] = [null, new Map()];
  return ({ index, detail }) => {
    const lines = records(detail.map);
    if (subject !== index) before = new Map();
    // No rule for an axis's sign holds all through training, so follow the last frame's.
    const signs = [0, 1].map((axis) => {
      const agreement = ({ row, path }) => path[2 + axis] * (before.get(row)?.[2 + axis] ?? 0);
      return lines.reduce((sum, line) => sum + agreement(line), 0) < 0 ? -1 : 1;
    });
    const paths = lines.map(({ path }) => path.map((value, at) => value * signs[at % 2]));
    [subject, before] = [index, new Map(lines.map(({ row }, at) => [row, paths[at]]))];
    const [x, y] = [0, 1].map((axis) => paths.flatMap((path) => [path[axis], path[2 + axis], null]));
    const marker = { ...CHARTS.map.data[0].marker, size: lines.flatMap(({ moved }) => [0, 8 * moved, 0]) };
    const heads = { x: paths.map((path) => path[2]), y: paths.map((path) => path[3]) };
    return [
      { x, y, marker },
      { ...heads, text: lines.map(rowHover), customdata: detail.map.row },
    ];
  };
}
