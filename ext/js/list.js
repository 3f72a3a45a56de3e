// A scrolling, sortable table. Its cells are updated in place: rebuilding them at every frame
// would lose the scroll position and any click in progress. It is one tab stop: the arrow keys
// move through its lines, and above the first, through its headings.

import { box, element, setText } from "./dom.js";
import { about } from "./format.js";

const SIDEWAYS = { ArrowLeft: -80, ArrowRight: 80 };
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

/** What stays the same about an item while its figures and its place change. */
const identity = (item) => item.row ?? item.name ?? item.rank ?? JSON.stringify(item);

const finiteShare = (share) => (Number.isFinite(share) ? Math.min(1, Math.max(0, share)) : 0);

/** A column of one of the items' numbers, marked as an estimate unless the item is `exact`. */
export const figureColumn = (title, key, format) => ({
  title,
  value: (line) => line[key],
  text: (line) => about(line.exact, format(line[key])),
});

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
  // The line or heading that Tab comes to.
  let stop = null;
  let pressed = null;
  node.tabIndex = -1;
  node.classList.toggle("rv-picks", Boolean(onPick));

  const headings = () => columns.filter(({ hidden }) => !hidden).map(({ header }) => header.firstChild);
  const hasFocus = () => node.contains(node.getRootNode().activeElement);

  function stopAt(target) {
    if (stop) stop.tabIndex = -1;
    (stop = target).tabIndex = 0;
  }

  node.addEventListener("focusin", ({ target }) => target !== node && stopAt(target));
  node.onkeydown = (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const [lines, tops] = [[...body.rows], headings()];
    const [at, column] = [lines.indexOf(event.target), tops.indexOf(event.target)];
    const page = Math.floor(node.clientHeight / head.offsetHeight) - 1;
    const line = (index) => lines[Math.max(0, Math.min(index, lines.length - 1))];
    const targets = {
      ArrowDown: line(at + 1),
      ArrowUp: at > 0 ? line(at - 1) : tops[Math.max(0, column)],
      PageDown: line(at + page),
      PageUp: line(at - page),
      Home: line(0),
      End: line(lines.length),
      ...(column >= 0 && { ArrowLeft: tops[column - 1] ?? stop, ArrowRight: tops[column + 1] ?? stop }),
    };
    if (targets[event.key]) targets[event.key].focus();
    else if (at >= 0 && ["Enter", " "].includes(event.key)) onPick?.(event.target.item);
    else if (event.key in SIDEWAYS) node.scrollLeft += SIDEWAYS[event.key];
    else return;
    event.preventDefault();
  };

  for (const column of columns) {
    const onclick = () => {
      reversed = sorted === column && !reversed;
      sorted = column;
      fill();
    };
    const button = element("button", { type: "button", tabIndex: -1, onclick }, column.title);
    const className = column.words ? "rv-words" : "";
    column.header = element("th", { title: column.help ?? "", className }, button);
    head.append(column.header);
  }

  function addLine() {
    const line = element("tr", { tabIndex: -1 }, ...columns.map(() => element("td")));
    // A frame may come between the press and the click.
    line.onpointerdown = () => (pressed = line.item);
    line.onclick = ({ detail }) => onPick?.(detail ? pressed : line.item);
    return body.appendChild(line);
  }

  /** The focus goes where its item has gone. If that has left the list, it is on no line. */
  function follow(item) {
    const line = [...body.rows].find((each) => identity(each.item) === identity(item));
    if (line === stop) return;
    if (!line) stopAt(body.firstChild ?? headings()[0]);
    (line ?? node).focus({ preventScroll: true });
    if (line) scrollTo(line);
  }

  /** Scrolls the list, and not the page. */
  function scrollTo(line) {
    if (!line) return;
    const least = line.offsetTop + line.offsetHeight - node.clientHeight;
    const most = line.offsetTop - head.offsetHeight;
    node.scrollTop = Math.min(most, Math.max(least, node.scrollTop));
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
    const focused = hasFocus();
    const held = node.getRootNode().activeElement === stop && stop?.item;
    while (body.rows.length > lines.length) body.lastChild.remove();
    lines.forEach((item, index) => {
      const line = body.rows[index] ?? addLine();
      line.item = item;
      line.ariaCurrent = line.classList.toggle("rv-chosen", isChosen(item));
      columns.forEach((column, at) => fillCell(line.cells[at], column, item));
    });
    if (!focused) stopAt(body.querySelector(".rv-chosen") ?? body.firstChild ?? headings()[0]);
    else if (held) follow(held);
    else if (!hasFocus()) node.focus({ preventScroll: true });
  }

  return {
    node,
    show(newItems, chosen = isChosen) {
      [items, isChosen] = [newItems, chosen];
      fill();
    },
    reveal: () => scrollTo(body.querySelector(".rv-chosen")),
  };
}
