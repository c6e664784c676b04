// Drawing the timeline's chart.
import { getElement } from "./dom.js";

export const MARKER_HEIGHT = 16;
const AXIS_HEIGHT = 18;
const GAP_STRIP_HEIGHT = 5;
const MIN_WIDTH = 4; // of a mark, a recording or a gap, so that none is too small to see
const LABEL_WIDTH = 72;
const TICK_SECONDS = [
  1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14400, 21600, 43200, 86400,
];
const canvas = getElement("chart");
const getColour = (name) => getComputedStyle(canvas).getPropertyValue(`--${name}`);

// `data` is the server's, and may be of a range other than `range` while that is being changed.
export function drawChart({
  data,
  range: [start, stop],
  formatPosition,
  getUtcOffset,
  cursor,
  selection,
}) {
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const toPixel = (position) => ((position - start) / (stop - start)) * width;
  const [top, bottom] = [MARKER_HEIGHT + 2, height - AXIS_HEIGHT];
  const fillInterval = (style, first, last, y, h, minStep = MIN_WIDTH) => {
    const span = Math.max(toPixel(last) - toPixel(first), minStep);
    context.fillStyle = style;
    const left = (toPixel(first) + toPixel(last) - span) / 2;
    if (toPixel(first) > width || toPixel(last) < 0) return;
    context.fillRect(span > minStep ? left : Math.max(0, Math.min(left, width - span)), y, span, h);
  };
  const stripTop = bottom - GAP_STRIP_HEIGHT;
  const chart = { context, toPixel, fillInterval, top, bottom: stripTop, width };
  const fillAll = (style, intervals, y, h, minWidth) =>
    intervals.forEach(([first, last]) => fillInterval(style, first, last, y, h, minWidth));
  const plotHeight = stripTop - top;
  const unjudgedGaps = data.gaps.filter((gap) => gap[2] === "not judged");
  fillAll(getColour("missing"), [[data.bounds[0], data.elapsed_stop]], top, plotHeight);
  fillAll(getColour("judged"), data.judged, top, plotHeight);
  drawScores(chart, data);
  fillAll(createStripePattern(context), unjudgedGaps, top, plotHeight);
  // Short recordings are widened over the gaps beside them, so the gaps also have their own strip.
  fillAll(getColour("soft"), data.gaps, stripTop + 1, GAP_STRIP_HEIGHT - 1, 2);
  for (const status of ["rejected", "confirmed", "undecided"]) {
    for (const [first, last] of data.markers.filter((marker) => marker[3] === status)) {
      fillInterval(getColour(status), first, last, 2, MARKER_HEIGHT - 2);
    }
  }
  drawAxis({ ...chart, bottom }, start, stop, formatPosition, getUtcOffset);
  if (selection) fillInterval("#08519c66", ...selection, 0, bottom);
  if (cursor !== null) fillInterval(getColour("ink"), cursor, cursor, 0, bottom + 4, 2);
}

function drawScores(
  { context, fillInterval, top, bottom, width },
  { peaks, threshold, start, stop },
) {
  const step = (stop - start) / peaks.length;
  peaks.forEach((peak, bar) => {
    const first = start + bar * step;
    if (peak)
      fillInterval(
        getColour("blue"),
        first,
        first + 1.5 * step,
        bottom,
        (-peak / 100) * (bottom - top),
        2,
      );
  });
  context.fillStyle = getColour("ink");
  for (let left = 0; threshold && left < width; left += 8) {
    context.fillRect(left, bottom - threshold * (bottom - top), 4, 1);
  }
}

function createStripePattern(context) {
  const tile = Object.assign(document.createElement("canvas"), { width: 1, height: 8 });
  const tileContext = tile.getContext("2d");
  for (const [style, height] of [
    ["#f5c542cc", 8],
    ["#5c4400", 2],
  ]) {
    tileContext.fillStyle = style;
    tileContext.fillRect(0, 0, 1, height);
  }
  return context.createPattern(tile, "repeat");
}

function drawAxis({ context, toPixel, bottom, width }, start, stop, formatPosition, getUtcOffset) {
  const minStep = ((stop - start) * LABEL_WIDTH) / width;
  const step =
    TICK_SECONDS.find((seconds) => seconds >= minStep) ?? Math.ceil(minStep / 86400) * 86400;
  const offset = getUtcOffset(start);
  Object.assign(context, {
    fillStyle: getColour("soft"),
    font: "11px system-ui",
    textBaseline: "top",
  });
  for (
    let position = Math.ceil((start + offset) / step) * step - offset;
    position <= stop;
    position += step
  ) {
    const text = step >= 60 ? formatPosition(position).slice(0, -3) : formatPosition(position);
    context.fillRect(toPixel(position), bottom, 1, AXIS_HEIGHT);
    if (toPixel(position) + context.measureText(text).width + 3 < width)
      context.fillText(text, toPixel(position) + 3, bottom + 5);
  }
}
