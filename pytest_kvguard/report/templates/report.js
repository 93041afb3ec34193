"use strict";
const COLOURS = ["#7fb8e6", "#f2b866", "#7fd1ae", "#d9a3d0", "#e8e06e", "#b3a6f0", "#c9b08f", "#9fd8e0"];
// A cell shows the first of these that happened in its step.
const MARKS = { evicted: "e", copied: "y", reused: "r", written: "w", zeroed: "z", allocated: "a", cached: "c", freed: "f" };
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

function add(parent, tag, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function tell(panel, map, block, step) {
  panel.replaceChildren();
  const isBad = block === map.block && step === map.step;
  add(panel, "b", `Block ${block} up to step ${step}${isBad ? ": the bad access" : ""}`);
  const isCut = map.cut_blocks.includes(block);
  if (isCut) add(panel, "p", "Its earlier events are left out.");
  const list = add(panel, "ol");
  for (const event of map.events.filter((each) => each.blocks.includes(block) && each.step <= step)) {
    const what = [event.action, event.request && `'${event.request}'`, event.detail].filter(Boolean).join(", ");
    const item = add(list, "li", `Step ${event.step}: ${what}`);
    event.lines.forEach((line) => add(item, "code", line));
  }
  if (!isCut && !list.children.length) add(panel, "p", "Nothing has happened to it.");
}

function paint(names, colourOf) {
  const stops = names.map((name, at) => `${colourOf(name)} ${(100 * at) / names.length}% ${(100 * (at + 1)) / names.length}%`);
  return `linear-gradient(${stops.join(", ")})`;
}

function drawMap(place) {
  const map = JSON.parse(place.dataset.map);
  const owners = [...new Set(map.holders.flat(2))];
  const colourOf = (name) => COLOURS[owners.indexOf(name) % COLOURS.length];
  const plot = add(place, "div");
  const panel = add(place, "div");
  const table = add(plot, "table");
  [plot.className, panel.className, panel.ariaLive, table.role] = ["plot", "told", "polite", "grid"];
  const heading = add(table, "tr");
  ["step", ...map.steps].forEach((step) => add(heading, "th", step));

  const cells = map.blocks.map((block, row) => {
    const line = add(table, "tr");
    add(line, "th", `block ${block}`).scope = "row";
    return map.steps.map((step, column) => {
      const holders = map.holders[row][column];
      const events = map.events.filter((each) => each.step === step && each.blocks.includes(block));
      const action = Object.keys(MARKS).find((name) => events.some((each) => each.action === name));
      const isBad = block === map.block && step === map.step;
      const cell = add(add(line, "td"), "button", isBad ? "!" : MARKS[action]);
      cell.ariaLabel = cell.title = `Block ${block}, step ${step}: ${holders.join(", ") || "free"}${isBad ? "; the bad access" : ""}`;
      cell.classList.toggle("bad", isBad);
      cell.classList.toggle("held", holders.length > 0);
      if (holders.length) cell.style.background = paint(holders, colourOf);
      cell.tabIndex = isBad ? 0 : -1;
      cell.onclick = () => cell.focus();
      cell.onfocus = () => {
        cells.flat().forEach((other) => (other.tabIndex = other === cell ? 0 : -1));
        tell(panel, map, block, step);
      };
      cell.onkeydown = (event) => {
        const move = MOVES[event.key];
        if (!move) return;
        event.preventDefault();
        cells[row + move[0]]?.[column + move[1]]?.focus();
      };
      return cell;
    });
  });

  const legend = add(plot, "p");
  legend.className = "legend";
  for (const name of owners) {
    const entry = add(legend, "span");
    const swatch = add(entry, "i");
    [swatch.className, swatch.style.background] = ["swatch", colourOf(name)];
    entry.append(name);
    legend.append(" ");
  }
  add(plot, "p", Object.entries(MARKS).map(([action, mark]) => `${mark} ${action}`).join(" · ")).className = "quiet";
  tell(panel, map, map.block, map.step);
}

// A case lies in a <noscript>, which costs nothing to load, and which is the page itself where scripts are off.
let opener = null;
function openCase() {
  const wasOpen = document.querySelector(".case");
  wasOpen?.remove();
  const id = decodeURIComponent(location.hash.slice(1));
  const source = document.querySelector(`noscript[data-case="${CSS.escape(id)}"]`);
  if (!source) return wasOpen && opener?.focus();
  if (!wasOpen) opener = document.querySelector(`a[href="#${CSS.escape(id)}"]`);
  source.insertAdjacentHTML("afterend", source.textContent);
  const article = source.nextElementSibling;
  article.classList.add("open");
  article.querySelectorAll("[data-map]").forEach(drawMap);
  article.focus();
}

function setUpFilters(form) {
  const traits = JSON.parse(form.dataset.traits);
  const ids = Object.keys(traits);
  const count = document.createElement("output");
  for (const name of new Set(ids.flatMap((id) => Object.keys(traits[id])))) {
    const values = [...new Set(ids.flatMap((id) => traits[id][name] ?? []))];
    values.sort((one, other) => one.localeCompare(other, "en", { numeric: true }));
    if (values.length < (name === "rule" || name === "outcome" ? 1 : 2)) continue;
    const select = add(add(form, "label", `${name.replaceAll("_", " ")} `), "select");
    select.name = name;
    add(select, "option", "any").value = "";
    values.forEach((value) => (add(select, "option", value).value = value));
  }
  form.append(count);
  form.onchange = () => {
    const chosen = [...form.querySelectorAll("select")].filter((select) => select.value);
    const shown = new Set(ids.filter((id) => chosen.every((select) => traits[id][select.name]?.includes(select.value))));
    document.querySelectorAll("[data-of]").forEach((each) => (each.hidden = !shown.has(each.dataset.of)));
    document.querySelectorAll("[data-holds]").forEach((each) => (each.hidden = !each.querySelector("[data-of]:not([hidden])")));
    count.value = chosen.length ? `${shown.size} of ${ids.length} cases` : "";
  };
}

addEventListener("hashchange", openCase);
addEventListener("keydown", (event) => event.key === "Escape" && document.querySelector(".case") && (location.hash = "!"));
setUpFilters(document.querySelector(".filters"));
openCase();
