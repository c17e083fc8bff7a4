// Charts on a small screen, whose width the server does not know.
(() => {
  if (window.kernwatchCharts) return;
  window.kernwatchCharts = true;

  // Plotly takes every touch for a zoom. Without it, a swipe scrolls and a tap becomes a click.
  document.addEventListener("touchstart", (event) => {
    if (event.target.closest(".js-plotly-plot")) event.stopPropagation();
  }, { capture: true, passive: true });

  // Of dates that would touch, the one drawn first stays. So with the labels of points.
  function thinLabels(chart) {
    for (const kind of ["g.xtick", "g.textpoint"]) thin(chart.querySelectorAll(kind));
  }

  function thin(labels) {
    const kept = [], gap = 8;
    for (const label of labels) {
      const box = label.getBoundingClientRect();
      const fits = kept.every(({ left, right, top, bottom }) =>
        box.left > right + gap || box.right + gap < left || box.top > bottom || box.bottom < top);
      label.classList.toggle("kw-crowded", !fits);
      if (fits) kept.push(box);
    }
  }

  const charts = document.getElementsByClassName("js-plotly-plot");
  new MutationObserver(() => {
    for (const chart of charts) {
      if (!chart.on || chart.kernwatchThinned === chart.on) continue;
      chart.kernwatchThinned = chart.on;
      chart.on("plotly_afterplot", () => thinLabels(chart));
      thinLabels(chart);
    }
  }).observe(document.body, { childList: true, subtree: true });
})();
