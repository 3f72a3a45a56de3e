// Building elements. Text only ever goes in as text nodes, never as HTML.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const box = (className, ...children) => element("div", { className }, ...children);

/** Leaves equal text alone, so that a user's selection of it survives a frame. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Makes a child for each of `texts`, unless they are those of the last call. */
export function setChildren(parent, texts, create) {
  if (JSON.stringify(parent.texts) === JSON.stringify(texts)) return;
  parent.texts = texts;
  parent.replaceChildren(...texts.map(create));
}

/** The nodes of a sentence in which `names` and `calls(like.this)` are code. */
export function withCode(text) {
  const parts = text.split(/`([\w.()=% ]+)`/);
  return parts.map((part, at) => (at % 2 ? element("code", {}, part) : part));
}

/** Buttons of which one is pressed. `choices` maps each value to its caption. */
export function chooser(className, choices, onChoose) {
  const buttons = Object.entries(choices).map(([value, caption]) =>
    element("button", { type: "button", value, onclick: () => onChoose(value) }, caption),
  );
  const press = (value) => {
    for (const button of buttons) button.setAttribute("aria-pressed", button.value === value);
  };
  return { node: box(className, ...buttons), press };
}

/** A titled part of a panel, with a line of small print under its content. */
export function section(title, content, ...controls) {
  const heading = element("span", { className: "rv-title" }, title);
  const print = box("rv-print");
  return {
    node: box("rv-section", box("rv-heading", heading, ...controls), content, print),
    entitle: (text) => setText(heading, text),
    remark: (...sentences) => setText(print, sentences.filter(Boolean).join(" ")),
  };
}
