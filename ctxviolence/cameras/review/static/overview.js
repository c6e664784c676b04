// The archive's summary: its cameras, the footage that was not judged, and the empty state.
import { getJson } from "./api.js";
import { createElement, getElement, setOptions } from "./dom.js";
import { formatCount, formatDay } from "./format.js";
import { isFiltered, list } from "./list.js";
import { clearMarks } from "./marks.js";
import { showDay, timeline } from "./timeline.js";
import { beginNavigation } from "./url_state.js";
import { showDayMessage, showMessage, showPosition } from "./viewer.js";

const MAX_DAY_COUNT = 200;
export let overview = null;

export async function refreshOverview() {
  overview = await getJson("archive");
  getElement("archive").textContent = overview.name;
  const cameras = overview.cameras.map((name) => [name, name]);
  setOptions("camera", [["", "All"], ...cameras], list.filters.camera);
  setOptions("timeline-camera", cameras, timeline.camera);
  drawUnjudged();
}

function getUnjudgedDays() {
  const { camera, date } = list.filters;
  return overview.unjudged.filter(
    (row) => (!camera || row[0] === camera) && (!date || row[1] === date),
  );
}

function formatUnjudged() {
  const count = getUnjudgedDays().reduce((sum, row) => sum + row[2], 0);
  return count ? `${formatCount(count, "recording")} not judged in full` : "";
}

export function drawUnjudged() {
  const [summary, days] = getElement("unjudged").children;
  getElement("unjudged").hidden = !formatUnjudged();
  summary.textContent = formatUnjudged();
  const createButton = ([camera, day, count]) =>
    createElement(
      "button",
      { onclick: () => chooseDay(camera, day) },
      `${camera} · ${formatDay(day)} · ${formatCount(count, "recording")}`,
    );
  days.replaceChildren(...getUnjudgedDays().slice(0, MAX_DAY_COUNT).map(createButton));
}

// Returns `requested` if the camera has footage on that day, or else its last day.
export async function findDayWithFootage(camera, requested) {
  const days = await getJson("days", { camera });
  return days.includes(requested) ? requested : days.at(-1);
}

// Shows a day's timeline, and plays its first footage.
export async function openDay(camera, requested) {
  clearMarks();
  const signal = showDayMessage(camera, requested, "Loading…");
  const day = await findDayWithFootage(camera, requested);
  signal.throwIfAborted();
  if (!day) return showMessage("This camera has no footage in the archive.");
  const { first_position: position } = await getJson("timeline", { camera, day }, signal);
  showDay(camera, day);
  if (position !== null) return showPosition(camera, day, { position });
  showDayMessage(
    camera,
    day,
    "This day has no recording.\nThe timeline shows what was judged live.",
  );
}

export function chooseDay(camera, day) {
  beginNavigation();
  getElement("timeline").scrollIntoView({ block: "nearest" });
  return openDay(camera, day);
}

function formatFinished() {
  if (!overview.cameras.length) return "Nothing has been scanned or watched yet.";
  if (list.entries.length)
    return `Every incident${isFiltered() ? " in this view" : ""} is decided.`;
  if (!isFiltered()) return "No incidents were found in the footage that was judged.";
  return `No ${list.filters.decision === "undecided" ? "undecided " : ""}incident matches these filters.`;
}

export function showFinished() {
  const warning = formatUnjudged() && `${formatUnjudged()}: see the timelines.`;
  showMessage(
    [formatFinished(), warning, "New incidents appear here as they come."]
      .filter(Boolean)
      .join("\n"),
  );
}
