// The status page. It shows only a current report: any other is removed, never left on the screen.
import { getJson, postJson } from "./api.js";
import { promptForAuthor, requireAuthor } from "./author.js";
import { getElement, setText } from "./dom.js";
import { formatCount, formatDuration, formatPercent } from "./format.js";

const POLL_MILLISECONDS = 2000;
const TIMEOUT_MILLISECONDS = 5000;
const MAX_PICTURE_AGE_SECONDS = 10;
const SEVERITY_CLASSES = { ok: "ok", warning: "caution", error: "error" };
const cards = new Map(); // by camera; they are reused, so that a control keeps its focus
let pollTimer = 0;
let pollNumber = 0;

function drawSummary(severity, text) {
  getElement("summary").className = SEVERITY_CLASSES[severity] ?? "";
  setText("summary", text);
  document.title = severity === "error" ? "⚠ Status" : "Status";
}

function hideReport(severity, text) {
  getElement("report").hidden = true;
  drawSummary(severity, text);
}

async function setSnooze(camera, seconds) {
  const author = await requireAuthor();
  if (!author) return;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
    await postJson("snoozes", { camera, seconds, author }, signal);
    setText("problem", "");
  } catch (error) {
    setText("problem", `The snooze of ${camera} may not have changed. ${error.message}`);
    getElement("problem").scrollIntoView({ block: "nearest" });
  }
  await pollStatus();
}

function createCard(camera) {
  const card = getElement("camera-template").content.firstElementChild.cloneNode(true);
  card.querySelector("h2").textContent = camera;
  card.querySelector("form").onsubmit = (event) => {
    event.preventDefault();
    setSnooze(camera, Number(card.querySelector("select").value));
  };
  card.querySelector(".resume").onclick = () => setSnooze(camera, null);
  const image = card.querySelector("img");
  image.onload = () => {
    image.dataset.loadedTime = new URL(image.currentSrc).searchParams.get("time");
    image.hidden = false;
  };
  image.onerror = () => (image.hidden = true);
  return card;
}

function drawPicture(card, { name, picture_time: time, severity }, now) {
  const image = card.querySelector("img");
  // A slow download is not interrupted, so the age is that of the picture on the screen.
  const ageSeconds = now - Math.min(time, image.hidden ? time : image.dataset.loadedTime);
  if (!time) {
    image.hidden = true;
    image.removeAttribute("src");
  } else if (image.complete && (image.hidden || image.dataset.loadedTime !== String(time)))
    image.src = `media/status.jpg?${new URLSearchParams({ camera: name, time })}`;
  const isOld = time && ageSeconds > MAX_PICTURE_AGE_SECONDS;
  const placeholder = severity === "error" ? "No picture" : "Waiting for a picture…";
  const label = isOld ? `${formatDuration(ageSeconds)} old` : time ? "" : placeholder;
  card.querySelector(".picture").classList.toggle("old", Boolean(isOld));
  card.querySelector(".picture span").textContent = label;
}

function drawCamera(card, camera, now) {
  const { state, cause, probability, threshold, snooze } = camera;
  const setPart = (selector, parts) => {
    const text = parts.filter(Boolean).join(" · ");
    Object.assign(card.querySelector(selector), { textContent: text, hidden: !text });
  };
  card.className = SEVERITY_CLASSES[camera.severity];
  drawPicture(card, camera, now);
  card.querySelector(".gauge").hidden = state !== "online";
  card.querySelector(".gauge").classList.toggle("over", probability > threshold);
  card.querySelector(".level").style.width = `${100 * probability}%`;
  card.querySelector(".limit").style.left = `${100 * threshold}%`;
  setPart(".state", [state]);
  const score = probability === null ? "No motion" : `Score ${formatPercent(probability)}`;
  setPart(
    ".score",
    state === "online" ? [score, `threshold ${formatPercent(threshold)}`] : [cause],
  );
  const { lag_seconds: lag, silent_seconds: silence } = camera;
  setPart(".lag", [
    lag !== null && `Lag ${formatDuration(lag)}`,
    silence !== null && `Last report ${formatDuration(silence)} ago`,
  ]);
  const minutes = snooze && Math.ceil((Date.parse(snooze.until) / 1000 - now) / 60);
  setPart(".muted", [
    camera.is_trial && "Trial mode: incidents are recorded, and no one is told",
    snooze && `Snoozed by ${snooze.author || "unknown"}, ${formatMinutes(minutes)} left`,
  ]);
  card.querySelector(".resume").hidden = !snooze;
}

const formatMinutes = (minutes) => (minutes === 1 ? "1 min" : formatDuration(60 * minutes));

function formatOutbox({ outbox_count: count, targets }) {
  const pending = (targets ?? []).filter((target) => target.pending_count);
  const details = pending.map(({ name, pending_count }) => `${pending_count} for ${name}`);
  if (details.length) return `Outbox: ${details.join(", ")}`;
  const suffix = targets?.length === 0 ? ", and no target to send alerts to" : "";
  return `Outbox: ${count ? formatCount(count, "message") : "empty"}${suffix}`;
}

function drawReport(report) {
  const names = report.cameras.map(({ name }) => name);
  if (JSON.stringify(names) !== JSON.stringify([...cards.keys()])) {
    cards.clear();
    for (const name of names) cards.set(name, createCard(name));
    getElement("cameras").replaceChildren(...cards.values());
  }
  for (const camera of report.cameras) drawCamera(cards.get(camera.name), camera, report.time);
  const watching = `Watching ${formatCount(names.length, "camera")}`;
  drawSummary(report.severity, report.messages.join("\n") || watching);
  const freeSpace = `Free disk: ${(report.free_bytes / 1e9).toFixed(1)} GB`;
  setText("totals", `${formatOutbox(report)} · ${freeSpace}`);
  getElement("report").hidden = false;
}

// A hidden page does not poll, so that `watch` makes no pictures for it.
async function pollStatus() {
  clearTimeout(pollTimer);
  const number = ++pollNumber;
  if (document.hidden) return hideReport(null, "Loading…");
  try {
    const report = await getJson("status", {}, AbortSignal.timeout(TIMEOUT_MILLISECONDS));
    if (number === pollNumber) drawReport(report);
  } catch (error) {
    if (number === pollNumber) hideReport("error", `The status is unknown. ${error.message}`);
  }
  if (number === pollNumber) pollTimer = setTimeout(pollStatus, POLL_MILLISECONDS);
}

document.addEventListener("visibilitychange", pollStatus);
getElement("name").onclick = promptForAuthor;
pollStatus();
