// A draw may remove or hide the control that has the focus, which would drop it on the page.

const isShown = (node) => node.isConnected && node.getClientRects().length > 0;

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
