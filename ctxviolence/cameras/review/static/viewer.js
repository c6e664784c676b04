// The current view: an incident with its details, a position in a recording, or a message.
import { getJson } from "./api.js";
import { createElement, createSignalSource, getElement, setEnabled, setText } from "./dom.js";
import { createStatusLabel, formatStart, formatSummary, formatTime, formatZone } from "./format.js";
import { findIndex, highlightRow, list } from "./list.js";
import { bindNoteField } from "./notes.js";
import { getPlayhead, player, showPlaceholder, showRegion, startPlayback } from "./player.js";
import { beginNavigation, readUrlState, writeUrlState } from "./url_state.js";

function drawDetails(incident) {
  getElement("incident").hidden = !incident;
  if (!incident) return;
  const { camera, clock_time: time, file, id, calibrated, state, actions } = incident;
  getElement("title").replaceChildren(
    `${camera} · ${formatStart(incident)} `,
    createStatusLabel(incident),
  );
  const warning = !calibrated && state !== "added" && "camera not calibrated";
  const facts = [formatSummary(incident), time && formatZone(time), time && file, id, warning];
  setText("facts", facts.filter(Boolean).join(" · "));
  setText(
    "evidence",
    actions.length ? `Nearest actions in the red box (often wrong): ${actions.join(", ")}` : "",
  );
  getElement("history").replaceChildren(
    ...incident.history.filter(isChange).map(createHistoryItem),
  );
  setEnabled("clear", incident.decision);
  setEnabled("hand-over", incident.clip_bytes);
}

// An entry whose note was undone may have nothing left to show.
function isChange({ verdict, author, note }, index, history) {
  const previous = history[index + 1] ?? { verdict: null };
  return note || verdict !== previous.verdict || (verdict && author !== previous.author);
}

function createHistoryItem({ verdict, author, time, note }) {
  const text = `${formatTime(time)} · ${author || "unknown"} · ${verdict ?? "undecided"}`;
  return createElement("li", {}, text, note ? createElement("b", {}, ` · ${note}`) : "");
}

// A second tap or key press comes sooner than this, and must not decide on the next incident.
const DECISION_DELAY_MILLISECONDS = 500;
const nextSignal = createSignalSource();
let lastIndex = -1; // in the list, of the last incident that was there

// `baseDecision` is the number of the decision that the reviewer's next one may replace, or 0.
// Polling never advances it, since a reviewer who watches the clip may miss a new decision.
export const viewer = { incident: null, baseDecision: 0, canDecide: false, isIdle: true };

const getLatestDecisionNumber = (incident) => incident?.history[0]?.number ?? 0;

function setCanDecide(canDecide) {
  viewer.canDecide = canDecide;
  setEnabled("confirm", canDecide);
  setEnabled("reject", canDecide);
}

// Clears the view for the incident `id`, or for none.
function clearViewer(id = null) {
  bindNoteField(id);
  Object.assign(viewer, { incident: null, isIdle: false });
  setCanDecide(false);
  showRegion([]);
  return nextSignal();
}

// `timeline` and `day` are a camera and its day, which the URL holds until footage plays.
function deselectIncident(timeline = "", day = "") {
  clearViewer();
  drawDetails(null);
  writeUrlState({ incident: "", at: "", timeline, day });
  highlightRow(null);
}

// The list may be out of date, so another reviewer may have decided on an undecided entry.
export const showUndecidedIncident = (id) =>
  showIncident(id, (incident) => (incident?.decision ? 0 : getLatestDecisionNumber(incident)));

export async function showIncident(id, getBaseDecision = getLatestDecisionNumber) {
  const signal = clearViewer(id);
  lastIndex = findIndex(id) >= 0 ? findIndex(id) : lastIndex;
  writeUrlState({ incident: id, at: "", timeline: "", day: "" });
  player.isPaused = false;
  const playbackStarted = startPlayback(`incidents/${encodeURIComponent(id)}/playback`);
  const [incident = null] = await getJson("details", { id }, signal);
  viewer.incident = incident;
  viewer.baseDecision = getBaseDecision(incident);
  drawDetails(incident);
  await playbackStarted;
  signal.throwIfAborted();
  showRegion(incident?.region ?? []);
  setTimeout(() => signal.aborted || setCanDecide(Boolean(incident)), DECISION_DELAY_MILLISECONDS);
  await highlightRow(id);
}

// Draws newer details, if their incident is still on the screen.
export function updateIncident(incident) {
  const isNewer = (incident?.history.length ?? -1) >= viewer.incident?.history.length;
  if (!isNewer || incident.id !== viewer.incident.id) return;
  // A scan or a watch may have found more of it, which must be seen before it is decided.
  const isSame = ["start_seconds", "seconds", "clip_bytes"].every(
    (key) => incident[key] === viewer.incident[key],
  );
  const { baseDecision } = viewer;
  if (!isSame) return void showIncident(incident.id, () => baseDecision);
  viewer.incident = incident;
  drawDetails(incident);
  showRegion(incident.region);
}

// If it cannot be played, a button repeats the request with a `direction`, which skips ahead.
function playFootage(path, parameters, origin) {
  const skipAhead = () => playFootage(path, { ...parameters, direction: 1 });
  const errorAction = parameters.direction ? undefined : ["Next footage", skipAhead];
  return startPlayback(path, parameters, { origin, errorAction });
}

export function showRecording(footage, seconds) {
  deselectIncident();
  return playFootage(`recordings/${footage}/playback`, { seconds });
}

// `parameters` has a `position`, and may have a `direction` or `snap_seconds`.
export function showPosition(camera, day, parameters) {
  const origin = parameters.direction ? getPlayhead() : null;
  deselectIncident(camera, day);
  return playFootage("timeline/playback", { camera, day, ...parameters }, origin);
}

// Unlike `showMessage`, this is not replaced by the next incident that arrives.
export function showDayMessage(camera, day, text) {
  deselectIncident(camera, day);
  return showPlaceholder(text);
}

export function showMessage(text) {
  deselectIncident();
  viewer.isIdle = true;
  showPlaceholder(text);
}

export function stepIncident(offset) {
  const index = findIndex(readUrlState().incident);
  // An incident that has left the list was followed by the one that now has its index.
  const requested = index >= 0 ? index + offset : Math.max(0, lastIndex + Math.min(0, offset));
  const entry = list.entries[index >= 0 ? requested : Math.min(requested, list.entries.length - 1)];
  if (!entry) return;
  beginNavigation();
  return showIncident(entry[0]);
}

export function seekBy(seconds) {
  const [playhead, video] = [getPlayhead(), player.video];
  const requested = video?.currentTime + seconds;
  if (video && (player.playback.is_looped || (requested >= 0 && requested < video.duration))) {
    video.currentTime = Math.max(0, Math.min(requested, video.duration - 0.05));
  } else if (playhead) {
    const parameters = { position: playhead.position + seconds, direction: Math.sign(seconds) };
    return showPosition(playhead.camera, playhead.day, parameters);
  }
}

// Whole seconds, so that the URL does not change at every tick.
player.addEventListener("tick", () => {
  const playhead = getPlayhead();
  if (playhead && !readUrlState().incident)
    writeUrlState({
      at: `${playhead.footage},${Math.floor(playhead.seconds)}`,
      timeline: "",
      day: "",
    });
});
