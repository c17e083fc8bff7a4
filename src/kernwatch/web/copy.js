// The buttons that copy a link or a summary.
(() => {
  if (window.kernwatchCopies) return;
  window.kernwatchCopies = true;

  async function copy(button) {
    const { link, text: summary, default: usual } = button.dataset;
    const home = button.dataset.home ?? new URL(".", location.href).href;
    let text = summary ? decodeURIComponent(summary) : home + link.slice("./".length);
    if (summary && usual) text = text.replaceAll(`](${usual}`, `](${home}`);
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text);
    } else {
      // Plain HTTP on another host has no clipboard API.
      const field = document.body.appendChild(document.createElement("textarea"));
      field.value = text;
      field.select();
      document.execCommand("copy");
      field.remove();
    }
    button.classList.add("kw-copied");
    setTimeout(() => button.classList.remove("kw-copied"), 1500);
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-link]");
    if (button) copy(button);
  });
})();
