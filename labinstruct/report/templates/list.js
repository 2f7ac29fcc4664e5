// A table whose rows sort, filter and open. Each entry is a tbody, with its card as unparsed text.
// `matches` and `describe` apply the page's own filters, and `prepare` gets each card that appears.
function setUpList({ noun, matches, describe = () => "", prepare = () => {} }) {
  const table = document.getElementById("list");
  const form = document.getElementById("filters");
  const openAll = document.getElementById("open-all");
  const headings = [...table.tHead.rows[0].cells];
  const entries = [...table.tBodies];
  const cards = new Map();
  const values = () => Object.fromEntries(new FormData(form));
  const defaults = values();
  const collator = new Intl.Collator("en", { numeric: true });

  // A card exists only near the window, so that any number of rows can be open.
  const observer = new IntersectionObserver(
    (changes) => changes.forEach((each) => (each.isIntersecting ? fill : empty)(each.target)),
    { rootMargin: "100% 0px" },
  );

  const cardOf = (entry) => entry.rows[1]?.cells[0];
  const isOpen = (entry) => entry.rows.length > 1;

  function fill(entry) {
    if (!isOpen(entry) || entry.classList.contains("filled")) return;
    entry.classList.add("filled");
    cardOf(entry).innerHTML = cards.get(entry);
    startPlayers(entry);
    prepare(cardOf(entry), values());
  }

  function empty(entry) {
    if (!entry.classList.contains("filled")) return;
    if (entry.offsetHeight) entry.style.setProperty("--height", `${entry.offsetHeight}px`);
    entry.classList.remove("filled");
    stopPlayers(entry);
    cardOf(entry).replaceChildren();
  }

  function setOpen(entry, open) {
    if (open === isOpen(entry)) return;
    entry.querySelector("button").ariaExpanded = open;
    entry.classList.toggle("open", open);
    if (open) {
      const row = Object.assign(entry.insertRow(), { className: "card" });
      row.insertCell().colSpan = headings.length;
      observer.observe(entry);
    } else {
      observer.unobserve(entry);
      empty(entry);
      entry.deleteRow(1);
    }
  }

  function filter() {
    const chosen = values();
    const words = chosen.search.trim().toLowerCase();
    for (const entry of entries) {
      entry.hidden = !(
        (!chosen.level || entry.dataset.level === chosen.level) &&
        entry.rows[0].cells[0].textContent.toLowerCase().includes(words) &&
        matches(entry.dataset, chosen)
      );
    }
    for (const entry of table.querySelectorAll(".filled")) prepare(cardOf(entry), chosen);
    const shown = entries.filter((entry) => !entry.hidden).length;
    const [some, all] = [shown, entries.length].map((count) => count.toLocaleString("en"));
    document.getElementById("count").textContent = `${some} of ${all} ${noun}`;
    document.getElementById("criteria").textContent = describe(chosen);
  }

  // A row without a value comes last in both orders, and equal rows keep the page's order.
  function sort(heading, order) {
    for (const each of headings) each.ariaSort = each === heading ? order : null;
    const keyed = entries.map((entry) => {
      const cell = heading && entry.rows[0].cells[heading.cellIndex];
      return { entry, key: cell ? (cell.dataset.value ?? cell.textContent) : "" };
    });
    const areNumbers = keyed.every(({ key }) => !isNaN(key));
    const compare = areNumbers ? (one, other) => one - other : collator.compare;
    const sign = order === "descending" ? -1 : 1;
    keyed.sort((a, b) => (a.key && b.key ? sign * compare(a.key, b.key) : !a.key - !b.key));
    table.append(...keyed.map(({ entry }) => entry));
  }

  // The address holds the filters, the order and the row last opened, so it can be shared.
  function save(entry) {
    const query = Object.entries(values()).filter(([name, value]) => value !== defaults[name]);
    const sorted = headings.find((heading) => heading.ariaSort);
    if (sorted) query.push(["sort", sorted.dataset.name], ["order", sorted.ariaSort]);
    const address = new URL(location);
    address.search = new URLSearchParams(query);
    address.hash = entry ? encodeURIComponent(entry.id) : "";
    history.replaceState(null, "", address);
  }

  function restore() {
    const saved = new URLSearchParams(location.search);
    for (const control of form.querySelectorAll("[name]")) {
      control.value = saved.get(control.name) ?? defaults[control.name];
      if (control.selectedIndex === -1) control.value = defaults[control.name];
    }
    filter();
    const heading = headings.find((each) => each.dataset.name === saved.get("sort"));
    if (heading || headings.some((each) => each.ariaSort)) sort(heading, saved.get("order"));
    const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
    if (cards.has(target)) {
      target.hidden = false; // a link shows its row, even if the filters leave it out
      setOpen(target, true);
      fill(target);
    }
    target?.scrollIntoView();
  }

  table.tHead.addEventListener("click", (event) => {
    const heading = event.target.closest("th");
    if (!heading) return;
    const opposite = { ascending: "descending", descending: "ascending" }[heading.ariaSort];
    sort(heading, opposite ?? heading.dataset.first);
    if (table.getBoundingClientRect().top < 0) table.scrollIntoView();
    save();
  });
  table.addEventListener("click", (event) => {
    const entry = event.target.closest("#list > tbody > tr:first-child")?.parentNode;
    const isSelectingText = !getSelection().isCollapsed && !event.target.closest("button");
    if (!entry || isSelectingText) return;
    setOpen(entry, !isOpen(entry));
    save(isOpen(entry) && entry);
    if (!isOpen(entry)) return;
    fill(entry);
    entry.scrollIntoView({ block: "nearest" });
  });
  openAll.addEventListener("change", () => entries.forEach((e) => setOpen(e, openAll.checked)));
  form.addEventListener("input", () => {
    filter();
    save();
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("popstate", restore);

  // The headings stick to the top of the window if they are low. All else must stay below them.
  function measureHeadings() {
    const isSticky = table.tHead.offsetHeight < innerHeight / 6;
    table.tHead.style.position = isSticky ? "sticky" : "";
    table.style.setProperty("--bar", `${isSticky ? table.tHead.offsetHeight : 0}px`);
  }
  addEventListener("resize", measureHeadings);

  for (const entry of entries) {
    const source = entry.querySelector("script");
    cards.set(entry, source.text);
    source.remove();
  }
  table.hidden = false;
  measureHeadings();
  restore();
  if (entries.length === 1) setOpen(entries[0], true);
}
