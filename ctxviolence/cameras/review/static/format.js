// Formatting. Times are in the camera's zone, whatever the browser's zone is.
import { createElement } from "./dom.js";

export const NO_DAY = "untimed";

export const formatDay = (day) => (day === NO_DAY ? "No clock time" : day);

// `time` is in ISO form, with its offset from UTC.
export const formatTime = (time) => `${time.slice(0, 10)} ${time.slice(11, 19)}`;

export const formatZone = (time) => (time.endsWith("Z") ? "UTC" : `UTC${time.slice(-6)}`);

export const formatClock = (seconds) => new Date(seconds * 1000).toISOString().slice(11, 19);

export const formatElapsed = (seconds) =>
  `${Math.floor(seconds / 3600)}:${formatClock(seconds).slice(3)}`;

export const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const formatPercent = (probability) => `${(100 * probability).toFixed(1)} %`;

// To the second, so that a day with a little footage is not missing for "24 h".
export function formatDuration(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds > 0 && seconds < 1 ? 1 : 0)} s`;
  const total = Math.round(seconds);
  const parts = { h: Math.floor(total / 3600), min: Math.floor(total / 60) % 60, s: total % 60 };
  return Object.entries(parts)
    .filter(([, value]) => value)
    .map(([unit, value]) => `${value} ${unit}`)
    .join(" ");
}

// Formats the offset `seconds` into a recording, with its date. `startTime` is an ISO time, or null.
export function formatTimestamp(startTime, seconds) {
  if (!startTime) return formatElapsed(seconds);
  const localStart = Date.parse(startTime.replace(/Z$|[+-]\d\d:\d\d$/, "") + "Z");
  return formatTime(new Date(localStart + 1000 * seconds).toISOString());
}

export function formatStart(incident) {
  const { clock_time: time, file, start_seconds: seconds } = incident;
  return time ? formatTime(time) : `${file} at ${formatElapsed(seconds)}`;
}

export function formatSummary({ probability, seconds, state }) {
  const source = probability === null ? [] : [formatPercent(probability)];
  return [...(state === "added" ? ["added by a person"] : source), formatDuration(seconds)].join(
    " · ",
  );
}

export function createStatusLabel({ decision, state, history }) {
  const status = decision ?? (state === "alarm" ? "undecided" : "unlisted");
  const unlistedText = state === "added" ? "undone" : "under the threshold";
  const authorSuffix = decision && history[0].author ? ` by ${history[0].author}` : "";
  const text = status === "unlisted" ? unlistedText : status;
  return createElement(
    "span",
    {},
    createElement("span", { className: `status ${status}` }, text),
    authorSuffix,
  );
}
