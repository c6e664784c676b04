// The thresholds page: one camera's last week at the threshold that the slider selects.
import { getJson } from "./api.js";
import { createElement, getElement, setOptions, setText } from "./dom.js";
import { formatCount, formatDuration, formatPercent, formatTime } from "./format.js";
import { readUrlState, writeUrlState } from "./url_state.js";

const ZOOM_MARGIN_SECONDS = 60;
const [slider, input] = [getElement("slider"), getElement("threshold")];
let requested = null; // `threshold` is undefined for the current one
let isLoading = false;

// The slider is in log-odds, since thresholds are often close to 1.
function getSliderThreshold() {
  const probability = 1 / (1 + Math.exp(-slider.value));
  return Number(probability.toFixed(probability > 0.98 ? 6 : 3));
}

function drawThreshold(threshold) {
  if (getSliderThreshold() !== threshold) slider.value = Math.log(threshold / (1 - threshold));
  input.value = Number(threshold.toPrecision(6));
  slider.ariaValueText = input.value;
}

function createRow(camera, { start, stop, time, probability, status, id, is_approximate }) {
  const zoom = [start - ZOOM_MARGIN_SECONDS, stop + ZOOM_MARGIN_SECONDS].join();
  const view = { timeline: camera, day: time.slice(0, 10), position: start, zoom };
  const score =
    probability !== null && `${is_approximate ? "≈ " : ""}${formatPercent(probability)}`;
  const label = { className: `status ${status ?? "new"}` };
  return createElement(
    "li",
    {},
    createElement("a", { href: `./#${new URLSearchParams(view)}` }, formatTime(time)),
    [score, formatDuration(stop - start)].filter(Boolean).join(" · "),
    id
      ? createElement("a", { ...label, href: `./#incident=${encodeURIComponent(id)}` }, status)
      : createElement("span", label, "new"),
  );
}

function drawRows(id, title, camera, rows, count) {
  const suffix = rows.length < count ? ` (${rows.length} are shown)` : "";
  setText(`${id}-title`, `${title}: ${count.toLocaleString("en")}${suffix}`);
  getElement(id).replaceChildren(...rows.map((row) => createRow(camera, row)));
}

function listCaveats(preview) {
  const { estimate_limit: limit, coarse_seconds: coarseSeconds } = preview;
  return [
    limit !== null &&
      preview.threshold < preview.current_threshold &&
      `Scores up to ${formatPercent(limit)} may be the prefilter's estimates (≈). With this ` +
        "threshold more windows would be scored in full, so the incidents may differ.",
    coarseSeconds &&
      `${formatDuration(coarseSeconds)} of footage was scanned by an earlier release, which ` +
        "stored coarse scores (≈). Scan it again for exact ones.",
    preview.has_threshold_changed && "The recorded incidents come from more than one threshold.",
  ].filter(Boolean);
}

function drawPreview(camera, preview) {
  const { incident_count: count, lost_count: lostCount, lost_confirmed_count: confirmed } = preview;
  const lost = `${lostCount} lost${confirmed ? ` (${confirmed} confirmed)` : ""}`;
  drawThreshold(preview.threshold);
  setText("count", `${formatCount(count, "incident")}: ${preview.new_count} new, ${lost}`);
  const [from, to] = preview.period.map((time) => formatTime(time).slice(0, -3));
  setText(
    "period",
    `${formatDuration(preview.judged_seconds)} judged from ${from} to ${to}. ` +
      `The current threshold is ${Number(preview.current_threshold.toPrecision(6))}.`,
  );
  setText("caveats", listCaveats(preview).join("\n"));
  getElement("lines").value = preview.lines.trim();
  drawRows("found", "At this threshold", camera, preview.incidents, count);
  drawRows("lost", "Recorded, but lost", camera, preview.lost, lostCount);
}

function showProblem(message) {
  setText("problem", message);
  getElement("result").hidden = Boolean(message);
}

// One request runs at a time, so that dragging the slider queues no work on the server.
async function requestPreview(threshold) {
  requested = { camera: getElement("camera").value, threshold };
  if (isLoading) return;
  isLoading = true;
  getElement("result").ariaBusy = "true";
  for (let sent; sent !== requested;) {
    sent = requested;
    writeUrlState(sent);
    const outcome = await getJson("threshold-preview", sent).catch((error) => error);
    if (sent !== requested) continue;
    showProblem(outcome instanceof Error ? outcome.message : "");
    if (!(outcome instanceof Error)) drawPreview(sent.camera, outcome);
  }
  isLoading = false;
  getElement("result").ariaBusy = "false";
}

function submitTypedThreshold() {
  const text = input.value.trim().replace(",", ".");
  const threshold = text.endsWith("%") ? text.slice(0, -1) / 100 : Number(text);
  if (threshold > 0 && threshold < 1) return requestPreview(threshold);
  showProblem("A threshold is a probability between 0 and 1, such as 0.8 or 80 %");
}

async function startPage() {
  const { camera, threshold } = readUrlState();
  const { cameras } = await getJson("archive");
  if (!cameras.length) return showProblem("Nothing has been scanned or watched yet.");
  const options = cameras.map((name) => [name, name]);
  setOptions("camera", options, cameras.includes(camera) ? camera : cameras[0]);
  return requestPreview(threshold);
}

slider.oninput = () => {
  drawThreshold(getSliderThreshold());
  requestPreview(getSliderThreshold());
};
input.onchange = submitTypedThreshold;
getElement("controls").onsubmit = (event) => {
  event.preventDefault();
  submitTypedThreshold();
};
getElement("camera").onchange = () => requestPreview();
getElement("reset").onclick = () => requestPreview();
getElement("lines").onfocus = ({ target }) => target.select();
startPage().catch((error) => showProblem(error.message));
