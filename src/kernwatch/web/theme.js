// Streamlit keeps the chosen theme under the path that was opened. This keeps it for every page.
(() => {
  if (window.kernwatchThemes) return;
  window.kernwatchThemes = true;

  const ITEM = "stMainMenuItem-theme-";
  document.addEventListener("click", (event) => {
    const item = event.target.closest(`[data-testid^=${ITEM}]`);
    if (!item) return;
    const theme = JSON.stringify(item.dataset.testid.slice(ITEM.length));
    for (const { pathname } of document.querySelectorAll(".kw-nav a")) {
      // Under a base path, the first page also opens without its last slash.
      for (const path of [pathname, pathname.replace(/(.)\/$/, "$1")]) {
        localStorage.setItem(`stActiveTheme-${path}-v2`, theme);
      }
    }
  }, true);
})();
