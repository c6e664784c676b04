// One camera's day: its chart, zoom and pointer input. It follows the player, and keeps its zoom
// while the day is unchanged.
import { getJson } from "./api.js";
import { drawChart, MARKER_HEIGHT } from "./chart.js";
import { createSignalSource, getElement, setOptions } from "./dom.js";
import { formatClock, formatDay, formatElapsed, NO_DAY } from "./format.js";
import { clearGaps, drawGaps, fetchGaps } from "./gaps.js";
import { getPlayhead, player } from "./player.js";
import { beginNavigation, writeUrlState } from "./url_state.js";
import { showIncident } from "./viewer.js";

const canvas = getElement("chart");
const MIN_RANGE_SECONDS = 4;
const [dataSignal, daysSignal] = [createSignalSource(), createSignalSource()];
let selection = null;
let selectedPosition = null; // the last position that was requested, which may have nothing to play

// Emits "position" when one is chosen, and "day" when the camera or the day changes. `zoom` is
// null while all of the day's footage is shown.
export const timeline = Object.assign(new EventTarget(), {
  camera: null,
  day: null,
  zoom: null,
  data: null,
});

export const getRange = () => timeline.zoom ?? [timeline.data.start, timeline.data.stop];

// With a `direction` of 1 or -1, a gap between recordings is skipped. Without one, a recording
// within `snapSeconds` is played.
export function selectPosition(position, { direction = 0, snapSeconds = 0 } = {}) {
  selectedPosition = position;
  scrollToPosition(position);
  const detail = { position, direction, snap_seconds: snapSeconds };
  timeline.dispatchEvent(new CustomEvent("position", { detail }));
}

export function getCursor() {
  const playhead = getPlayhead();
  if (!playhead) return selectedPosition;
  return playhead.camera === timeline.camera && playhead.day === timeline.day
    ? playhead.position
    : null;
}

export function getUtcOffset(position) {
  const { offsets } = timeline.data;
  return (offsets.findLast(([from]) => from <= position) ?? offsets[0])[1];
}

export function formatPosition(position) {
  if (timeline.day === NO_DAY) return formatElapsed(position);
  if (position === timeline.data.bounds[1]) return "24:00:00";
  return formatClock(position + getUtcOffset(position));
}

function drawTimeline() {
  const { data } = timeline;
  if (data)
    drawChart({
      data,
      range: getRange(),
      formatPosition,
      getUtcOffset,
      cursor: getCursor(),
      selection,
    });
}

export function setSelection(interval) {
  selection = interval;
  drawTimeline();
}

export function showDay(camera, day, zoom = null) {
  Object.assign(timeline, { camera, day, zoom, data: null });
  selectedPosition = null;
  canvas.width += 0; // clears it
  clearGaps();
  timeline.dispatchEvent(new Event("day"));
  return refreshTimeline();
}

async function refreshDayOptions() {
  const days = new Set(await getJson("days", { camera: timeline.camera }, daysSignal()));
  const options = [...days.add(timeline.day)].sort().map((day) => [day, formatDay(day)]);
  getElement("timeline-camera").value = timeline.camera;
  setOptions("timeline-day", options.reverse(), timeline.day);
}

async function refreshGaps(rangeLoaded) {
  const gaps = await fetchGaps();
  // Times are formatted with the day's offsets. A zoom may have replaced this request for them.
  await rangeLoaded.catch(() => {});
  if (timeline.data) drawGaps(gaps);
}

export async function refreshTimeline() {
  if (timeline.camera === null) return;
  const rangeLoaded = loadRange();
  await Promise.all([rangeLoaded, refreshDayOptions(), refreshGaps(rangeLoaded)]);
}

async function loadRange() {
  const { camera, day, zoom } = timeline;
  writeUrlState({ zoom: zoom?.map((position) => position.toFixed(1)).join() });
  timeline.data = await getJson(
    "timeline",
    { camera, day, start: zoom?.[0], stop: zoom?.[1] },
    dataSignal(),
  );
  timeline.zoom &&= [timeline.data.start, timeline.data.stop];
  getElement("timeline").hidden = false;
  drawTimeline();
}

// Shows `seconds` from `start`, as far as the day allows. The old bars are stretched meanwhile.
function setRange(start, seconds) {
  const [first, last] = timeline.data.bounds;
  const length = Math.min(Math.max(seconds, MIN_RANGE_SECONDS), last - first);
  const from = Math.max(first, Math.min(start, last - length));
  timeline.zoom = [from, from + length];
  drawTimeline();
  return loadRange();
}

// `anchor` keeps its screen position. It defaults to the playhead, or else the centre.
export function zoomBy(factor, anchor = getCursor()) {
  if (!timeline.data) return;
  const [start, stop] = getRange();
  const pivot = anchor !== null && anchor >= start && anchor <= stop ? anchor : (start + stop) / 2;
  const seconds = Math.max(MIN_RANGE_SECONDS, (stop - start) / factor);
  return setRange(pivot - ((pivot - start) * seconds) / (stop - start), seconds);
}

export const zoomToCursor = () =>
  timeline.data && getCursor() !== null && setRange(getCursor() - 30, 60);

export function resetZoom() {
  timeline.zoom = null;
  return timeline.data && loadRange();
}

function scrollToPosition(position) {
  if (!timeline.data) return;
  const [start, stop] = getRange();
  if (position < start || position > stop) setRange(position - (stop - start) / 4, stop - start);
}

function followPlayer() {
  selectedPosition = null;
  const { camera, day, position } = getPlayhead();
  if (camera !== timeline.camera || day !== timeline.day) return showDay(camera, day);
  if (timeline.zoom) scrollToPosition(position);
}

for (const name of ["playback", "frame", "day"]) player.addEventListener(name, followPlayer);
player.addEventListener("tick", drawTimeline);
new ResizeObserver(drawTimeline).observe(getElement("chart"));

const CLICK_PIXELS = 6; // a pointer that moves less than this has clicked
const SNAP_PIXELS = { mouse: 6, touch: 16 }; // how far a click may miss a mark or a recording
let press = null;

const getSecondsPerPixel = () => (getRange()[1] - getRange()[0]) / canvas.clientWidth;
const getPosition = (event) => getRange()[0] + event.offsetX * getSecondsPerPixel();

function handleClick(event) {
  const position = getPosition(event);
  const getDistance = ([start, stop]) => Math.max(start - position, position - stop);
  const [nearest] = timeline.data.markers.toSorted((a, b) => getDistance(a) - getDistance(b));
  const snapSeconds = (SNAP_PIXELS[event.pointerType] ?? SNAP_PIXELS.mouse) * getSecondsPerPixel();
  const isOnMarker =
    event.offsetY <= MARKER_HEIGHT && nearest && getDistance(nearest) < snapSeconds;
  beginNavigation();
  return isOnMarker ? showIncident(nearest[2]) : selectPosition(position, { snapSeconds });
}

canvas.onpointerdown = (event) => {
  if (!timeline.data || event.button) return;
  press = { x: event.clientX, range: getRange(), isDrag: false };
  canvas.setPointerCapture(event.pointerId);
};

canvas.onpointermove = (event) => {
  if (!press || !timeline.data) return;
  const [deltaX, [start, stop]] = [event.clientX - press.x, press.range];
  press.isDrag ||= Math.abs(deltaX) > CLICK_PIXELS;
  if (press.isDrag) setRange(start - deltaX * getSecondsPerPixel(), stop - start);
};

canvas.onpointerup = (event) => {
  if (press && !press.isDrag && timeline.data) handleClick(event);
  press = null;
};

canvas.onpointercancel = () => (press = null);

canvas.onwheel = (event) => {
  event.preventDefault();
  if (timeline.data) zoomBy(2 ** (-event.deltaY / 200), getPosition(event));
};
