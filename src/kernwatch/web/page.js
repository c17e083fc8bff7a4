// What plain HTML cannot do in Streamlit: follow a link without a reload.
(() => {
  if (window.kernwatchReady) return;
  window.kernwatchReady = true;

  // Streamlit runs the page again when the history changes, as it does for the back button.
  const redraw = () => dispatchEvent(new PopStateEvent("popstate"));

  function go(href, stay) {
    const url = new URL(href, location.href);
    const samePage = url.pathname === location.pathname;
    if (url.href !== location.href) history.pushState(null, "", url);
    redraw();
    if (!samePage || !stay) document.querySelector("[data-testid=stMain]")?.scrollTo(0, 0);
  }

  window.kernwatchGo = go;

  // Streamlit drops what is asked for while it has no connection, as when a phone wakes up.
  const app = document.querySelector(".stApp");
  new MutationObserver(() => {
    if (app.dataset.testConnectionState === "CONNECTED") setTimeout(redraw);
  }).observe(app, { attributeFilter: ["data-test-connection-state"] });

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a.kw-link");
    if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
      event.preventDefault();
      go(link.href, link.closest("th, .kw-tabs, [data-stay]"));
    }
  });

  // A point's custom data is the link to its detail.
  document.addEventListener("pointerover", (event) => {
    const chart = event.target.closest?.(".js-plotly-plot");
    if (!chart?.on || chart.kernwatchLinked === chart.on) return;
    chart.kernwatchLinked = chart.on;
    chart.on("plotly_click", ({ points }) => points[0].customdata && go(points[0].customdata));
    chart.on("plotly_hover", ({ points }) => {
      chart.classList.toggle("kw-pointing", Boolean(points[0].customdata));
    });
    chart.on("plotly_unhover", () => chart.classList.remove("kw-pointing"));
  });
})();
