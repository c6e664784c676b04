// The list of the whole day's gaps, by cause. It does not depend on the timeline's zoom.
import { getJson } from "./api.js";
import { createElement, createSignalSource, getElement, setText } from "./dom.js";
import { formatCount, formatDuration } from "./format.js";
import { formatPosition, selectPosition, timeline } from "./timeline.js";

const INITIAL_GAP_COUNT = 4;
const GAP_COUNT_STEP = 200;
const nextSignal = createSignalSource();
const visibleCounts = new Map(); // by cause

export function clearGaps() {
  nextSignal();
  visibleCounts.clear();
  setText("judged", "");
  getElement("gaps").replaceChildren();
}

export const fetchGaps = () =>
  getJson("gaps", { camera: timeline.camera, day: timeline.day }, nextSignal());

export function drawGaps({ judged_seconds: judgedSeconds, gaps }) {
  const count = gaps.length ? formatCount(gaps.length, "gap") : "no gaps";
  setText("judged", `Judged: ${formatDuration(judgedSeconds)}, with ${count}`);
  const notJudgedFirst = gaps.toSorted((a, b) => (a[2] === "missing") - (b[2] === "missing"));
  const groups = Map.groupBy(notJudgedFirst, (gap) => gap[3]).values();
  getElement("gaps").replaceChildren(...Array.from(groups, createCauseItem));
}

function createCauseItem(gaps) {
  const [[, , kind, cause]] = gaps;
  const seconds = gaps.reduce((sum, [start, stop]) => sum + stop - start, 0);
  const visibleCount = visibleCounts.get(cause) ?? INITIAL_GAP_COUNT;
  const item = createElement(
    "li",
    { className: kind.replace(" ", "-") },
    `${kind === "missing" ? "Missing" : "Not judged"}: ${cause} (${formatDuration(seconds)}) `,
    ...gaps.slice(0, visibleCount).map(createGapButton),
  );
  const onclick = () => {
    visibleCounts.set(cause, visibleCount + GAP_COUNT_STEP);
    item.replaceWith(createCauseItem(gaps));
  };
  if (gaps.length > visibleCount)
    item.append(createElement("button", { onclick }, `${gaps.length - visibleCount} more`));
  return item;
}

const createGapButton = ([start, stop]) =>
  createElement(
    "button",
    {
      title: formatDuration(stop - start),
      onclick: () => selectPosition(Math.min(start + 0.1, stop)),
    },
    `${formatPosition(start)}–${formatPosition(stop)}`,
  );
