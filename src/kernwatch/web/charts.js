// Charts on a small screen, whose width the server does not know.
(() => {
  if (window.kernwatchCharts) return;
  window.kernwatchCharts = true;

  // Plotly takes every touch for a zoom. Without it, a swipe scrolls and a tap becomes a click.
  document.addEventListener("touchstart", (event) => {
    if (event.target.closest(".js-plotly-plot")) event.stopPropagation();
  }, { capture: true, passive: true });

  // Of the labels along the bottom that would touch, the earlier in `tickvals` stays.
  function thinLabels(chart) {
    const kept = [], gap = 8;
    for (const label of chart.querySelectorAll("g.xtick")) {
      const box = label.getBoundingClientRect();
      const fits = kept.every(({ left, right }) => box.left > right + gap || box.right < left - gap);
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
