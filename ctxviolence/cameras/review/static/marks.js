// The marks of the start and the end of a missed incident.
import { getElement, setText } from "./dom.js";
import { formatDuration } from "./format.js";
import { getPlayhead } from "./player.js";
import { setSelection, timeline } from "./timeline.js";

const MAX_INCIDENT_SECONDS = 600;
const DEFAULT_RADIUS_SECONDS = 2; // with no marks, an incident extends this far on either side
let marks = {}; // `start` and `end`, each a result of `getPlayhead`

function setMarks(values) {
  marks = values;
  const { start, end } = marks;
  const formatMark = (name, playhead) => playhead && `${name} ${playhead.time.split(" ").at(-1)}`;
  const length = start && end && `(${formatDuration(end.position - start.position)})`;
  setText(
    "marked",
    [formatMark("From", start), formatMark("to", end), length].filter(Boolean).join(" "),
  );
  getElement("unmark").hidden = !(start || end);
  setSelection(start || end ? [(start ?? end).position, (end ?? start).position] : null);
}

export const clearMarks = () => setMarks({});

// The other mark is dropped if the two cannot be the ends of one incident.
export function setMark(name) {
  const playhead = getPlayhead();
  if (!playhead) return;
  const { start, end } = { ...marks, [name]: playhead };
  const isValid = start && end && start.camera === end.camera && start.position < end.position;
  setMarks(isValid ? { start, end } : { [name]: playhead });
}

// An end that was not marked stops short of the incidents on either side.
// Returns null if there is neither a mark nor footage.
export function getSelectedInterval() {
  const playhead = getPlayhead();
  const anchor = marks.start ?? marks.end ?? playhead;
  if (!anchor) return null;
  const others = timeline.data?.markers ?? [];
  const stops = others.map(([, stop]) => stop).filter((stop) => stop <= anchor.position);
  const starts = others.map(([start]) => start).filter((start) => start >= anchor.position);
  const start =
    marks.start?.position ?? Math.max(anchor.position - DEFAULT_RADIUS_SECONDS, ...stops);
  const hasPlayedPastStart =
    marks.start && playhead?.camera === anchor.camera && playhead.position > start + 1;
  const defaultStop = hasPlayedPastStart
    ? playhead.position
    : Math.min(anchor.position + DEFAULT_RADIUS_SECONDS, ...starts);
  const seconds = (marks.end?.position ?? defaultStop) - start;
  return {
    footage: anchor.footage,
    start_seconds: anchor.seconds + start - anchor.position,
    seconds,
  };
}

// Marks survive a change of day only if the footage has just passed midnight.
export function clearMarksOfOtherDay() {
  const mark = marks.start ?? marks.end;
  if (!mark || (mark.camera === timeline.camera && mark.day === timeline.day)) return;
  const playhead = getPlayhead();
  const isNear =
    playhead?.camera === mark.camera &&
    Math.abs(playhead.position - mark.position) <= MAX_INCIDENT_SECONDS;
  if (!isNear) clearMarks();
}
