// Which rows the user means. recviz/view/_answers.py describes a choice, and applies it alike.

import { measure, whole } from "./format.js";

const ONLY_TEXTS = { broken: "with NaN or infinite values", untrained: "that no lookup has trained" };

/** Without case, accents or variant forms. */
export function folded(text) {
  const bare = text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "");
  return bare.normalize("NFC").replace(/[^ -~]/g, (letter) => LETTERS[letter] ?? letter);
}

/** What is typed in the search: a range of rows such as 100-200, or else text to find. */
export function typedChoice(text, table) {
  const ends = text.match(/^([\d,_]+) *(?:-|–|\.\.|to) *([\d,_]+)$/)?.slice(1);
  const [first, last] = ends?.map((end) => parseInt(end.replace(/\D/g, ""))) ?? [];
  const isRange = first <= last && first < table.rows;
  return { table: table.index, ...(isRange ? { row: [first, Math.min(last, table.rows - 1)] } : { text }) };
}

export function matching(lines, { text, step, only, table: _, ...ranges }) {
  const wanted = folded(text ?? "");
  const isNumber = /^(\d+|\d{1,3}([,.' _]\d{3})+)$/.test(wanted);
  const number = isNumber ? String(BigInt(wanted.replace(/\D/g, ""))) : "none";
  const named = (line) => String(line.row) === number || line.rawId === number;
  const inside = (value, [low, high]) => Number.isFinite(value) && value >= low && value <= high;
  const passes = (line) =>
    text
      ? named(line) || (wanted && folded(line.label ?? "").includes(wanted))
      : Object.entries(ranges).every(([key, range]) => inside(line[key], range)) &&
        (!step || (line.last >= step[0] && line.first <= step[1])) &&
        (!only || (only === "broken" ? typeof line.drift === "string" : line.trained === 0));
  const order = (a, b) => named(b) - named(a) || b.lookups - a.lookups || a.row - b.row;
  return lines.filter(passes).sort(order);
}

export function described({ text, row, rank, step, lookups, drift, only }) {
  const span = (ends, format = whole) => [...new Set(ends.map((end) => format(end)))].join("–");
  if (text) return `matching “${text}”`;
  if (drift) {
    const counts = span([Math.ceil(lookups[0]), Math.floor(lookups[1])]);
    return `with ${counts} lookups and drift ${span(drift.map((d) => Math.max(0, d)), measure)}`;
  }
  const some = (noun, ends) => ends && `${noun}${ends[0] === ends[1] ? "" : "s"} ${span(ends)}`;
  const where = [some("with id", row), some("at rank", rank), ONLY_TEXTS[only]].filter(Boolean);
  return where.join(" ") + (step ? `, in use around ${some("step", step)}` : "");
}
