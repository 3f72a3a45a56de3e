// Where the keyboard is: keys stay in the dashboard, and a draw does not lose the focus.

const isShown = (node) => node.isConnected && node.getClientRects().length > 0;

/** A notebook takes letters and arrows for commands, such as "d d" to delete the cell. Escape leaves. */
export function keepKeys(root) {
  root.tabIndex = -1;
  // JupyterLab asks the focused element itself, before any that holds it.
  root.addEventListener("focusin", ({ target }) => target.setAttribute("data-lm-suppress-shortcuts", "true"));
  root.addEventListener("keydown", (event) => {
    event.stopPropagation();
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault();
    event.target.blur();
    root.closest(".jp-Cell")?.focus({ preventScroll: true });
  });
}

/** Call before a draw. Call the result after it, to move a lost focus to the nearest control. */
export function holdFocus(root) {
  const active = () => root.getRootNode().activeElement;
  const around = [];
  for (let node = active(); root.contains(node); node = node.parentElement) around.push(node);
  return () => {
    const [was] = around;
    if (!was || isShown(was) || ![was, null, document.body].includes(active())) return;
    const stops = (node) => [...node.querySelectorAll("input, select, button, [tabindex]")];
    const usable = (node) => node.tabIndex >= 0 && !node.disabled && isShown(node);
    around.flatMap(stops).find(usable)?.focus({ preventScroll: true });
  };
}
