// Follows the page's theme, which `prefers-color-scheme` does not in JupyterLab.

export function isDark(node) {
  const { jpThemeLight } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "false";
  // Elsewhere, light text around the dashboard means a dark page.
  const channels = getComputedStyle(node).color.match(/[\d.]+/g) ?? [];
  return channels.slice(0, 3).reduce((sum, channel) => sum + Number(channel), 0) > 384;
}

/** Calls back when the theme may have changed. Returns a function that stops it. */
export function watchTheme(callback) {
  const observer = new MutationObserver(callback);
  const attributeFilter = ["class", "theme", "data-theme", "data-jp-theme-light"];
  for (const node of [document.documentElement, document.body]) {
    observer.observe(node, { attributeFilter });
  }
  const preference = matchMedia("(prefers-color-scheme: dark)");
  preference.addEventListener("change", callback);
  return () => {
    observer.disconnect();
    preference.removeEventListener("change", callback);
  };
}
