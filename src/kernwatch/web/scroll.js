// Moving about a long page.
(() => {
  if (window.kernwatchScrolls) return;
  window.kernwatchScrolls = true;

  // A page arrives piece by piece, so the section may not be there yet.
  function jump(button) {
    const headings = [...document.querySelectorAll(".kw h2")];
    const heading = headings.find((own) => own.textContent === button.dataset.section);
    if (heading) heading.scrollIntoView();
    if (document.querySelector("[data-test-script-state=running]") && button.isConnected) {
      setTimeout(jump, 100, button);
    }
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-section]");
    if (button) jump(button);
  });

  // Streamlit's menu does not scroll with the page, and would lie over the text.
  document.addEventListener("scroll", ({ target }) => {
    if (target.dataset?.testid === "stMain") {
      document.body.classList.toggle("kw-scrolled", target.scrollTop > 16);
    }
  }, true);
})();
