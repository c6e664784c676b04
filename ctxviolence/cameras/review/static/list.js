// The filtered incident list. All ids are loaded, but only one page is rendered.
import { getJson } from "./api.js";
import { createElement, createSignalSource, getElement, setEnabled } from "./dom.js";
import { createStatusLabel, formatCount, formatStart, formatSummary } from "./format.js";
import { writeUrlState } from "./url_state.js";

const PAGE_SIZE = 20;
const DEFAULT_FILTERS = { camera: "", date: "", decision: "", order: "confidence" };
const [listSignal, pageSignal] = [createSignalSource(), createSignalSource()];
let page = 0;
let currentId = null;

// Emits "choose" with the id of a row that is clicked.
export const list = Object.assign(new EventTarget(), {
  entries: [],
  filters: { ...DEFAULT_FILTERS },
});

export const findIndex = (id) => list.entries.findIndex(([entryId]) => entryId === id);

export const isFiltered = () => ["camera", "date", "decision"].some((name) => list.filters[name]);

// A value that its field does not offer falls back to the default.
export function setFilters(values) {
  for (const [name, defaultValue] of Object.entries(DEFAULT_FILTERS)) {
    // Setting a date again would interrupt its typing.
    if (getElement(name).value !== values[name])
      getElement(name).value = values[name] ?? defaultValue;
    if (defaultValue) getElement(name).value ||= defaultValue;
    list.filters[name] = getElement(name).value;
  }
  writeUrlState({
    ...list.filters,
    order: list.filters.order === DEFAULT_FILTERS.order ? "" : list.filters.order,
  });
  page = 0;
}

export const readFilterInputs = () =>
  Object.fromEntries(Object.keys(DEFAULT_FILTERS).map((name) => [name, getElement(name).value]));

export async function refreshList() {
  list.entries = await getJson("incidents", list.filters, listSignal());
  drawCount();
}

// Applies a decision locally, before the list is reloaded.
export function setStatus(id, status) {
  listSignal(); // a pending response may predate the decision
  if (findIndex(id) >= 0) list.entries[findIndex(id)] = [id, status];
  drawCount();
}

// Returns the first undecided incident after this one, wrapping around at the end.
export function findNextUndecided(id) {
  const index = findIndex(id) + 1;
  const isUndecided = ([entryId, status]) =>
    entryId !== id && ["undecided", "unlisted"].includes(status);
  return (list.entries.slice(index).find(isUndecided) ?? list.entries.find(isUndecided))?.[0];
}

export async function highlightRow(id) {
  currentId = id;
  if (findIndex(id) >= 0) page = Math.floor(findIndex(id) / PAGE_SIZE);
  await drawPage();
  const [rows, row] = [
    getElement("rows"),
    getElement("rows").querySelector('[aria-current="true"]'),
  ];
  // On a phone the list shares a scrolling area with the details, which should stay in view.
  if (rows.scrollHeight > rows.clientHeight) row?.scrollIntoView({ block: "nearest" });
}

export function turnPage(offset) {
  page += offset;
  getElement("rows").scrollTop = 0;
  return drawPage();
}

export async function drawPage() {
  const pageCount = Math.ceil(list.entries.length / PAGE_SIZE);
  page = Math.max(0, Math.min(page, pageCount - 1));
  const ids = list.entries.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE).map(([id]) => id);
  const signal = pageSignal();
  drawRows(ids.length ? await getJson("details", { id: ids }, signal) : []);
  getElement("page").textContent = `${page + 1} of ${pageCount}`;
  for (const id of ["page", "earlier-page", "later-page"]) getElement(id).hidden = pageCount < 2;
  setEnabled("earlier-page", page > 0);
  setEnabled("later-page", page < pageCount - 1);
}

function drawCount() {
  const [total, undecidedCount] = [
    list.entries.length,
    list.entries.filter(([, status]) => status === "undecided").length,
  ];
  const count = formatCount(total, "incident");
  const undecidedText = undecidedCount
    ? `${undecidedCount.toLocaleString("en")} undecided`
    : "all decided";
  const isMixed = total && !list.filters.decision;
  getElement("count").textContent = isMixed
    ? `${count}, ${undecidedText}`
    : total
      ? count
      : "No incidents";
}

// Rows that stay are kept, so that their stills are not loaded again and the focus is not lost.
function drawRows(incidents) {
  const previousRows = new Map(
    [...getElement("rows").children].map((row) => [row.dataset.id, row]),
  );
  const rows = incidents.map((incident) =>
    fillRow(previousRows.get(incident.id) ?? createRow(incident.id), incident),
  );
  const isSame =
    rows.length === previousRows.size &&
    rows.every((row, index) => row === getElement("rows").children[index]);
  if (!isSame) getElement("rows").replaceChildren(...rows);
}

function createRow(id) {
  const onclick = () => list.dispatchEvent(new CustomEvent("choose", { detail: id }));
  const row = createElement(
    "button",
    { className: "item", onclick },
    createElement("span", { className: "no-still" }),
    createElement("span"),
  );
  row.dataset.id = id;
  return row;
}

function fillRow(row, incident) {
  if (incident.clip_bytes && row.firstChild.tagName !== "IMG") {
    const src = `media/incidents/${incident.id}.jpg`;
    row.firstChild.replaceWith(createElement("img", { src, alt: "", loading: "lazy" }));
  }
  row.ariaCurrent = String(incident.id === currentId);
  row.lastChild.replaceChildren(
    createElement(
      "div",
      {},
      createElement("b", {}, incident.camera),
      ` · ${formatStart(incident)}`,
    ),
    createElement("div", { className: "soft" }, formatSummary(incident)),
    createStatusLabel(incident),
  );
  return row;
}
