// A scrolling, sortable table. Its cells are updated in place: rebuilding them at every frame
// would lose the scroll position and any click in progress.

import { box, element, setText } from "./dom.js";

const collator = new Intl.Collator("en", { numeric: true });

function comparer(column) {
  if (column.words) return (a, b) => collator.compare(column.text(a), column.text(b));
  // Falling, with NaN and infinity first and the unmeasured last.
  const size = (item) => {
    const value = column.value(item);
    return typeof value === "string" ? Number.MAX_VALUE : (value ?? -1);
  };
  return (a, b) => size(b) - size(a);
}

function fillCell(cell, column, item) {
  setText(cell, column.text(item));
  cell.hidden = column.hidden;
  cell.className = column.hidden ? "" : column.words ? "rv-words" : column.bar ? "rv-bar" : "";
  cell.classList.toggle("rv-alarm", Boolean(column.alarm?.(item)));
  cell.title = column.tip?.(item) ?? (column.words ? cell.textContent : "");
  if (column.bar) cell.style.setProperty("--rv-share", finiteShare(column.bar(item)));
}

const finiteShare = (share) => (Number.isFinite(share) ? Math.min(1, Math.max(0, share)) : 0);

/**
 * A column has a `title` and `text(item)`, and either `words: true` or a numeric `value(item)`.
 * It may have `help`, `tip(item)`, `alarm(item)`, `bar(item)` from 0 to 1, and `when(item)`,
 * which some item must pass for the column to show. With `onPick`, lines can be chosen.
 */
export function createList(className, definitions, onPick) {
  const columns = definitions.map((column) => ({ ...column }));
  const body = element("tbody");
  const head = element("tr");
  const node = box(`rv-list ${className}`, element("table", {}, element("thead", {}, head), body));
  let items = [];
  let isChosen = () => false;
  let sorted = null;
  let reversed = false;

  for (const column of columns) {
    const onclick = () => {
      reversed = sorted === column && !reversed;
      sorted = column;
      fill();
    };
    const button = element("button", { type: "button", onclick }, column.title);
    const className = column.words ? "rv-words" : "";
    column.header = element("th", { title: column.help ?? "", className }, button);
    head.append(column.header);
  }

  function addLine() {
    const line = element("tr", {}, ...columns.map(() => element("td")));
    if (onPick) {
      line.tabIndex = 0;
      line.onclick = () => onPick(line.item);
      line.onkeydown = (event) => event.key === "Enter" && line.click();
    }
    return body.appendChild(line);
  }

  function fill() {
    const lines = sorted ? [...items].sort(comparer(sorted)) : items;
    if (reversed) lines.reverse();
    for (const column of columns) {
      column.header.hidden = column.hidden = Boolean(column.when) && !items.some(column.when);
      const rising = Boolean(column.words) !== reversed;
      const order = rising ? "ascending" : "descending";
      column.header.setAttribute("aria-sort", column === sorted ? order : "none");
    }
    while (body.rows.length > lines.length) body.lastChild.remove();
    lines.forEach((item, index) => {
      const line = body.rows[index] ?? addLine();
      line.item = item;
      line.classList.toggle("rv-chosen", isChosen(item));
      columns.forEach((column, at) => fillCell(line.cells[at], column, item));
    });
  }

  return {
    node,
    show(newItems, chosen = isChosen) {
      [items, isChosen] = [newItems, chosen];
      fill();
    },
    /** Scrolls the list, and not the page, to the chosen line. */
    reveal() {
      const line = body.querySelector(".rv-chosen");
      if (!line) return;
      const least = line.offsetTop + line.offsetHeight - node.clientHeight;
      const most = line.offsetTop - head.offsetHeight;
      node.scrollTop = Math.min(most, Math.max(least, node.scrollTop));
    },
  };
}
