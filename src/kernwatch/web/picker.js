// Pickers and the search box change the address, as a link does. picker.py draws them.
(() => {
  if (window.kernwatchPicks) return;
  window.kernwatchPicks = true;

  const SEARCHED_FROM = 9;
  const given = (name) => new URLSearchParams(location.search).getAll(name);
  const fieldOf = (name) => document.querySelector(`[data-parameter="${CSS.escape(name)}"]`);

  // Of the address as it is now, which may be a pick ahead of the page.
  function change(sets, clears = [], keeps = {}) {
    const url = new URL(location.href);
    const kept = Object.entries(keeps).filter(([name]) => !url.searchParams.get(name));
    const changes = [...kept, ...clears.map((name) => [name, ""]), ...Object.entries(sets)];
    for (const [name, values] of changes) {
      url.searchParams.delete(name);
      for (const value of [values].flat()) if (value) url.searchParams.append(name, value);
    }
    window.kernwatchGo(url, true);
  }

  function add(parent, name, properties) {
    return parent.appendChild(Object.assign(document.createElement(name), properties));
  }

  // The menu is outside what Streamlit draws, so a refresh leaves it as it is.
  function openMenu(button) {
    const name = button.dataset.parameter;
    const menu = JSON.parse(decodeURIComponent(button.dataset.menu));
    const isAhead = menu.many && String(given(name)) !== String(menu.given);
    const chosen = new Set(isAhead ? given(name) : menu.chosen);
    const dialog = add(document.querySelector(".stApp"), "dialog", { className: "kw-menu" });
    const search = add(dialog, "input", {
      hidden: !menu.typed && menu.options.length < SEARCHED_FROM,
      placeholder: "Type to find",
    });
    const list = add(dialog, "div", {
      role: "listbox",
      ariaLabel: button.ariaLabel,
      ariaMultiSelectable: Boolean(menu.many),
    });
    if (menu.typed) add(dialog, "small", { textContent: menu.typed });

    function pick(option, value, sets) {
      if (menu.many) {
        if (!chosen.delete(value)) chosen.add(value);
        option.ariaSelected = chosen.has(value);
        return change({ [name]: [...chosen] });
      }
      dialog.close();
      // What is shown already clears nothing. It still takes back a pick that is on its way.
      if (chosen.has(value)) change({ [name]: value });
      else change({ ...sets, [name]: value }, menu.clears, menu.keeps);
    }

    function fill() {
      const text = search.value.trim();
      const has = (own) => own.toLowerCase().includes(text.toLowerCase());
      const found = menu.options.filter(([value, label]) => has(label) || has(value));
      if (menu.typed && text) found.push([text, `Go to ${text}`, {}]);
      list.replaceChildren();
      for (const [value, label, sets] of found) {
        const option = add(list, "button", { role: "option", textContent: label, tabIndex: -1 });
        option.ariaSelected = chosen.has(value);
        option.onclick = () => pick(option, value, sets);
      }
    }

    search.oninput = fill;
    dialog.onclick = (event) => event.target === dialog && dialog.close();
    dialog.onclose = () => {
      dialog.remove();
      button.ariaExpanded = false;
      if (document.activeElement === document.body) fieldOf(name)?.focus({ preventScroll: true });
    };
    dialog.onkeydown = (event) => {
      const options = [...list.children];
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (step) (options[options.indexOf(event.target) + step] ?? search).focus();
      else if (event.key === "Enter" && event.target === search) options[0]?.click();
      else return;
      event.preventDefault();
    };
    fill();
    dialog.showModal();
    button.ariaExpanded = true;
    const { left, bottom } = button.getBoundingClientRect();
    const within = (wanted, room) => `${Math.max(8, Math.min(wanted, room - 8))}px`;
    dialog.style.left = within(left, innerWidth - dialog.offsetWidth);
    dialog.style.top = within(bottom + 4, innerHeight - dialog.offsetHeight);
    const current = list.querySelector("[aria-selected=true]") ?? list.firstChild;
    current?.scrollIntoView({ block: "nearest" });
    // On a phone, the keyboard would cover the options.
    (search.hidden || matchMedia("(pointer: coarse)").matches ? current : search)?.focus();
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("button[data-menu]");
    if (button) openMenu(button);
  });

  // The back button.
  addEventListener("popstate", (event) => {
    if (event.isTrusted) document.querySelector(".kw-menu")?.close();
  });

  // Enter submits the search box. Until then, `edited` is the box that has unsent text.
  let edited, focused;
  document.addEventListener("input", ({ target }) => {
    if (target.matches("[data-parameter]")) edited = target;
  });
  document.addEventListener("keydown", ({ key, target, isComposing }) => {
    if (key !== "Enter" || isComposing || !target.matches("input[data-parameter]")) return;
    const { parameter, clears } = target.dataset;
    edited = null;
    change({ [parameter]: target.value }, clears.split(" "));
  });
  document.addEventListener("focusin", ({ target }) => {
    focused = target.matches("[data-parameter]") ? target : null;
  });
  document.addEventListener("pointerdown", ({ target }) => {
    if (target !== focused) focused = null;
  });
  document.addEventListener("click", ({ target }) => {
    if (target.closest("a.kw-link")) edited = null;
  });

  // A field that Streamlit has replaced hands on its unsent text and the focus.
  const successor = (field) => field && !field.isConnected && fieldOf(field.dataset.parameter);
  new MutationObserver(() => {
    const [box, next] = [successor(edited), successor(focused)];
    if (box) edited = Object.assign(box, { value: edited.value });
    if (next && document.activeElement === document.body) {
      next.setSelectionRange?.(focused.selectionStart, focused.selectionEnd);
      next.focus({ preventScroll: true });
    }
  }).observe(document.body, { childList: true, subtree: true });
})();
