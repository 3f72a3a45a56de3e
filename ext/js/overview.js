// The overview: a line per table, which also chooses the table that the panels show.

import { folded } from "./choice.js";
import { box, element, setText } from "./dom.js";
import { about, measure, percent, whole } from "./format.js";
import { createList } from "./list.js";

// Fewer tables than this are all in sight, and need no filter.
const FILTER_FROM = 8;

const touchedShare = (table) => table.touched / (table.rows || 1);

const changedShare = (table) => table.changed / table.rows;
const hasLookups = (table) => table.lookups != null;

const driftColumn = (title, key, help) => ({
  title,
  help,
  when: (table) => table.dim,
  value: (table) => table[key],
  text: (table) => about(table.driftExact, measure(table[key])),
  alarm: (table) => typeof table[key] === "string",
});

const TABLE_COLUMNS = [
  { title: "Table", words: true, text: (table) => table.name, tip: (table) => table.fullName },
  { title: "Rows", value: (table) => table.rows, text: (table) => whole(table.rows) },
  { title: "Dim", when: (table) => table.dim, value: (table) => table.dim, text: (table) => whole(table.dim) },
  {
    title: "Changed",
    help: "The share of rows that differ between the two checkpoints",
    when: (table) => table.changed != null,
    value: changedShare,
    bar: changedShare,
    text: (table) => percent(changedShare(table)),
    tip: (table) => `${whole(table.changed)} rows`,
  },
  {
    title: "Not finite",
    help: "Rows with NaN or infinite values in the later checkpoint",
    when: (table) => table.broken,
    alarm: (table) => table.broken,
    value: (table) => table.broken,
    text: (table) => whole(table.broken),
  },
  {
    title: "Touched",
    when: hasLookups,
    help: "The share of rows looked up at least once",
    value: touchedShare,
    bar: touchedShare,
    text: (table) =>
      (table.direct ? "read directly · " : "") + about(table.exact, percent(touchedShare(table))),
    tip: (table) => about(table.exact, `${whole(table.touched)} rows`),
  },
  {
    title: "Lookups",
    when: hasLookups,
    help: "In training and evaluation, without padding",
    value: (table) => table.lookups,
    text: (table) => about(table.complete, whole(table.lookups)),
  },
  {
    title: "Out of range",
    help: "Ids that name no row of the table",
    when: (table) => table.outOfRange,
    alarm: (table) => table.outOfRange,
    value: (table) => table.outOfRange,
    text: (table) => whole(table.outOfRange),
  },
  {
    title: "Skew (top 1%)",
    when: hasLookups,
    help: "The share of lookups that the hottest 1% of touched rows take",
    value: (table) => table.skew,
    bar: (table) => table.skew,
    text: (table) => about(table.exact, percent(table.skew)),
  },
  driftColumn("Median drift", "drift", "L2 distance from the start, over the touched or changed rows"),
  driftColumn("Max drift", "driftMax", "The largest L2 distance of a row from its start"),
];

export function createOverview(change) {
  const list = createList("rv-overview", TABLE_COLUMNS, ({ index }) => change({ table: index }));
  const filter = element("input", { type: "search", placeholder: "Filter tables", hidden: true });
  filter.setAttribute("aria-label", "Filter tables");
  filter.oninput = () => change({});
  const none = box("rv-none");
  let revealed = null;

  function draw({ frame, table }) {
    const wanted = folded(filter.value.trim());
    const tables = frame.tables.filter(({ fullName }) => folded(fullName).includes(wanted));
    filter.hidden = frame.tables.length < FILTER_FROM;
    list.show(tables, ({ index }) => index === table.index);
    none.hidden = tables.length > 0;
    setText(none, `No table has “${filter.value.trim()}” in its name.`);
    if (revealed !== table.index) list.reveal();
    revealed = table.index;
  }

  return { node: box("", list.node, none), filter, draw };
}
