// Opens the view that the URL specifies, and polls the archive for changes.
import { getJson, UserError } from "./api.js";
import { requireAuthor } from "./author.js";
import { registerCommands } from "./commands.js";
import { getElement, setText, showToast } from "./dom.js";
import {
  drawPage,
  findNextUndecided,
  list,
  readFilterInputs,
  refreshList,
  setFilters,
} from "./list.js";
import { clearMarksOfOtherDay } from "./marks.js";
import {
  chooseDay,
  drawUnjudged,
  findDayWithFootage,
  openDay,
  overview,
  refreshOverview,
  showFinished,
} from "./overview.js";
import { player } from "./player.js";
import { registerTimeInput } from "./time_input.js";
import { refreshTimeline, selectPosition, showDay, timeline } from "./timeline.js";
import { beginNavigation, parsePair, readUrlState, writeUrlState } from "./url_state.js";
import {
  showDayMessage,
  showIncident,
  showPosition,
  showRecording,
  showUndecidedIncident,
  updateIncident,
  viewer,
} from "./viewer.js";

const POLL_MILLISECONDS = 1000;
let revision = null;
let pendingViewCount = 0; // how many views are being opened; a refresh would abort their requests

// Shows the first incident that waits for a decision, or says that there is none.
async function showFirst() {
  const isDecidedFilter = ["confirmed", "rejected"].includes(list.filters.decision);
  const id = isDecidedFilter ? list.entries[0]?.[0] : findNextUndecided();
  if (id) return isDecidedFilter ? showIncident(id) : showUndecidedIncident(id);
  showFinished();
  const camera = list.filters.camera || timeline.camera || overview.cameras[0];
  const day = camera && (await findDayWithFootage(camera, list.filters.date || timeline.day));
  if (day && (camera !== timeline.camera || day !== timeline.day)) await showDay(camera, day);
}

// A link to a time shows that part of the timeline, even if there is no recording to play.
async function openPosition({ timeline: camera, day, position }, zoom) {
  const signal = showDayMessage(camera, day, "Loading…");
  await showDay(camera, day, zoom);
  signal.throwIfAborted();
  getElement("timeline").scrollIntoView({ block: "nearest" });
  selectPosition(parseFloat(position));
}

async function openView(view) {
  setFilters(view);
  drawUnjudged();
  pendingViewCount += 1;
  const [incidentId] = await Promise.all([
    view.incident && getJson("linked-incident", { id: view.incident }),
    refreshList(),
  ]).finally(() => (pendingViewCount -= 1));
  const [playhead, zoom] = [parsePair(view.at), parsePair(view.zoom)];
  if (playhead) player.isPaused = true;
  if (incidentId) await showIncident(incidentId);
  else if (playhead) await showRecording(...playhead);
  else if (view.timeline && Number.isFinite(parseFloat(view.position)))
    return openPosition(view, zoom);
  else if (view.timeline) await openDay(view.timeline, view.day);
  else await showFirst();
  if (zoom && timeline.camera !== null) await showDay(timeline.camera, timeline.day, zoom);
}

async function refreshView() {
  const id = viewer.incident?.id;
  const [details] = await Promise.all([
    id && getJson("details", { id }),
    refreshOverview(),
    refreshList(),
  ]);
  updateIncident(details?.[0]);
  await Promise.all([viewer.isIdle ? showFirst() : drawPage(), refreshTimeline()]);
}

async function pollRevision() {
  try {
    const latestRevision = await getJson("revision");
    setText("offline", "");
    if (latestRevision !== revision && !pendingViewCount) {
      await refreshView();
      revision = latestRevision;
    }
  } catch (error) {
    if (error.name !== "AbortError")
      setText("offline", `${error.message}. This page may be out of date.`);
  }
  setTimeout(pollRevision, POLL_MILLISECONDS);
}

// A list that was changed with the mouse would keep the focus, and swallow the next key.
function addChangeHandler(id, action) {
  let isPointerInput = false;
  getElement(id).onpointerdown = () => (isPointerInput = true);
  getElement(id).onkeydown = () => void (isPointerInput = false);
  getElement(id).onchange = ({ target }) => {
    if (isPointerInput) target.blur();
    action();
  };
}

addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof UserError) showToast(event.reason.message, { isError: true });
  if (event.reason instanceof UserError || event.reason.name === "AbortError")
    event.preventDefault();
});
addEventListener("popstate", () => openView(readUrlState()));
list.addEventListener("choose", ({ detail }) => {
  beginNavigation();
  showIncident(detail);
});
timeline.addEventListener("day", clearMarksOfOtherDay);
timeline.addEventListener("position", ({ detail }) => {
  // A link's own position adds no history entry, so that Back returns to the page that has it.
  if (!detail.direction && !readUrlState().position) beginNavigation();
  writeUrlState({ position: "" });
  showPosition(timeline.camera, timeline.day, detail);
});
addChangeHandler("filters", () => {
  beginNavigation();
  openView(readFilterInputs());
});
addChangeHandler("timeline-camera", () =>
  chooseDay(getElement("timeline-camera").value, timeline.day),
);
addChangeHandler("timeline-day", () =>
  chooseDay(timeline.camera, getElement("timeline-day").value),
);

async function startApp() {
  const view = readUrlState();
  [revision] = await Promise.all([getJson("revision"), refreshOverview()]);
  registerCommands();
  registerTimeInput();
  // A link to an incident shows it at once. The name is then asked for at the first decision.
  if (!view.incident) requireAuthor();
  setTimeout(pollRevision, POLL_MILLISECONDS);
  await openView(view);
}

startApp();
