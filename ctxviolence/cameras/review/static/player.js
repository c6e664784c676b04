// The video player and its controls. It plays an incident's clip, or a recording chunk by chunk.
import { getBlob, getJson, UserError } from "./api.js";
import { createElement, createSignalSource, getElement, setEnabled, setText } from "./dom.js";
import { formatDuration, formatTimestamp, NO_DAY } from "./format.js";

const SPEEDS = [1, 2, 4, 0.5];
const NOTICE_MILLISECONDS = 10_000;
const RETRY_MILLISECONDS = 1000;
const STALL_MILLISECONDS = 1000;
const MAX_JOIN_SECONDS = 1.5; // file names give whole seconds, so adjacent files leave small gaps
const SEEK_ERROR_SECONDS = 0.005; // a browser may report a time just before the requested one
const nextSignal = createSignalSource();
let noticeTimer = 0;
let lastPlayhead = null; // at the previous tick of the current video

// Emits "playback" when the source is resolved, "frame" when it is displayed, "tick" as it plays,
// and "day" when a recording passes midnight.
export const player = Object.assign(new EventTarget(), {
  playback: null,
  video: null,
  isPaused: false,
  speed: 1,
});

const emitEvent = (name) => player.dispatchEvent(new Event(name));

// Returns the segment, position, formatted time and day at `videoSeconds` into `playback`.
function locatePlayhead({ camera, segments }, videoSeconds) {
  let remainingSeconds = videoSeconds;
  for (const segment of segments) {
    const duration = segment.stop - segment.start;
    if (remainingSeconds <= duration || segment === segments.at(-1)) {
      const seconds = segment.start + remainingSeconds;
      // The end of a segment is exclusive, and may be the next day's first instant.
      const clockSeconds = Math.min(
        seconds + SEEK_ERROR_SECONDS,
        segment.stop - SEEK_ERROR_SECONDS,
      );
      const time = formatTimestamp(segment.start_time, clockSeconds);
      const day = segment.start_time ? time.slice(0, 10) : NO_DAY;
      return { ...segment, camera, seconds, position: segment.position + seconds, time, day };
    }
    remainingSeconds -= duration;
  }
}

export const getPlayhead = () =>
  player.playback &&
  locatePlayhead(player.playback, player.video?.currentTime ?? player.playback.seek);

function showNotice(text) {
  setText("notice", text);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => setText("notice", ""), NOTICE_MILLISECONDS);
}

// Reports what lies between the playhead `origin`, which may be null, and the current one.
function announceJump(origin, { notice, gap_seconds: gapSeconds }) {
  const { day, time, position } = getPlayhead();
  const cause = notice || (gapSeconds ? `No footage for ${formatDuration(gapSeconds)}` : "");
  const isNewDay = origin && origin.day !== day;
  const hasJumped = origin && cause && Math.abs(position - origin.position) > MAX_JOIN_SECONDS;
  const move = hasJumped ? `Jumped from ${origin.time} to ${time}` : isNewDay && `Now on ${day}`;
  if (cause || move) showNotice([cause, move].filter(Boolean).join(". "));
}

// A video may pass midnight, and an incident's clip leaves out the gaps between its segments.
function handleTimeUpdate() {
  const previous = lastPlayhead;
  const playhead = getPlayhead();
  lastPlayhead = playhead;
  if (previous && previous.footage !== playhead.footage && playhead.position > previous.position) {
    const previousStop = previous.position - previous.seconds + previous.stop;
    const gapSeconds = playhead.position - playhead.seconds + playhead.start - previousStop;
    if (gapSeconds > MAX_JOIN_SECONDS) announceJump(previous, { gap_seconds: gapSeconds });
  } else if (previous && previous.day !== playhead.day && !player.playback.is_looped) {
    announceJump(previous, {});
    emitEvent("day");
  }
  emitEvent("tick");
}

// `action`, if any, is a button's label and handler.
function setCover(text, [label, onclick] = []) {
  getElement("cover").hidden = !text;
  getElement("cover").replaceChildren(
    text,
    label ? createElement("button", { onclick }, label) : "",
  );
}

// Shows a message in place of any footage.
export function showPlaceholder(text, action) {
  const signal = nextSignal();
  getElement("screen").querySelectorAll("video").forEach(discardVideo);
  player.playback = player.video = null;
  setCover(text, action);
  showNotice("");
  emitEvent("tick");
  return signal;
}

// `path` and `parameters` identify the playback to the server. `origin` is the playhead from which
// a step was taken, and `errorAction` is offered if there is nothing to play.
export async function startPlayback(path, parameters = {}, { origin, errorAction } = {}) {
  const signal = showPlaceholder("Loading…");
  const load = async () => {
    player.playback = await getJson(path, { ...parameters, origin: origin?.position }, signal);
    emitEvent("playback");
    return loadSource(player.playback, signal);
  };
  await showVideoOrError(load, signal, { origin, errorAction });
}

export function setPaused(isPaused) {
  player.isPaused = isPaused;
  if (isPaused) player.video?.pause();
  else player.video?.play().catch(() => {}); // a browser may refuse until the page is touched
  emitEvent("tick");
}

export function cycleSpeed() {
  player.speed = SPEEDS[(SPEEDS.indexOf(player.speed) + 1) % SPEEDS.length];
  if (player.video) player.video.playbackRate = player.speed;
  emitEvent("tick");
}

async function loadSource(playback, signal) {
  const source = playback.is_clip ? playback.url : await getBlob(playback.url, signal);
  return { playback, source };
}

// Skips the chunks that cannot be loaded, such as those of a recording that was just deleted.
async function loadFollowing({ next, segments }, signal) {
  const origin = segments.at(-1).position + segments.at(-1).stop;
  let notice = "";
  for (let following = next; ;) {
    const parameters = { seconds: following[1], direction: 1, origin };
    const playback = await getJson(`recordings/${following[0]}/playback`, parameters, signal);
    try {
      return await loadSource({ ...playback, notice: notice || playback.notice }, signal);
    } catch (error) {
      if (!error.status || error.isRetryable || !playback.next) throw error;
      notice ||= error.message;
      following = playback.next;
    }
  }
}

// Repeats `load` while the server cannot be reached.
async function showVideoOrError(load, signal, { origin, errorAction } = {}) {
  while (!signal.aborted) {
    try {
      await showVideo(await load(), signal);
      return announceJump(origin, player.playback);
    } catch (error) {
      if (signal.aborted) return;
      if (!error.isRetryable) return setCover(error.message, errorAction);
      setCover(`${error.message}. Trying again…`);
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  }
}

// A video element does not tell a failed request from a format that it cannot decode.
async function throwVideoError(signal) {
  await getJson("revision", {}, signal);
  throw new UserError("This browser cannot play the video");
}

// Each chunk gets a new element on top of the last, so that there is no black frame between them.
async function showVideo({ playback, source }, signal) {
  const src = source instanceof Blob ? URL.createObjectURL(source) : source;
  const loop = playback.is_looped;
  const video = createElement("video", { src, muted: true, playsInline: true, loop });
  const previousVideo = player.video;
  getElement("screen").append(video);
  const isLoaded = await new Promise((resolve) => {
    video.onloadedmetadata = () => resolve(true);
    video.onerror = () => resolve(false);
  });
  signal.throwIfAborted();
  if (!isLoaded) {
    discardVideo(video);
    await throwVideoError(signal);
  }
  if (previousVideo) previousVideo.ontimeupdate = previousVideo.onerror = null;
  Object.assign(player, { playback, video });
  Object.assign(video, { currentTime: playback.seek, playbackRate: player.speed });
  lastPlayhead = getPlayhead();
  video.ontimeupdate = handleTimeUpdate;
  video.onloadeddata = () => previousVideo && discardVideo(previousVideo);
  video.onclick = () => setPaused(!player.isPaused);
  video.onerror = () => {
    if (video.error.code !== MediaError.MEDIA_ERR_NETWORK)
      return setCover("This browser cannot play the video");
    const resumed = { playback: { ...playback, seek: video.currentTime }, source };
    showVideoOrError(() => resumed, signal);
  };
  prefetchNext(video, playback, signal);
  setCover("");
  setPaused(player.isPaused);
  emitEvent("frame");
}

// The next chunk is transcoded while this one plays.
function prefetchNext(video, playback, signal) {
  if (!playback.next) {
    video.onended = () => {
      setPaused(true);
      showNotice("There is no later footage");
    };
    return;
  }
  let prefetched = loadFollowing(playback, signal).catch(() => null); // repeated when it is due
  const load = async () => {
    const loaded = await prefetched;
    prefetched = null;
    return loaded ?? loadFollowing(playback, signal);
  };
  video.onended = () => {
    video.onended = null;
    setTimeout(() => {
      if (player.video === video && getElement("cover").hidden) setCover("Loading…");
    }, STALL_MILLISECONDS);
    showVideoOrError(load, signal, { origin: getPlayhead() });
  };
}

function discardVideo(video) {
  URL.revokeObjectURL(video.src);
  video.onended = video.ontimeupdate = video.onerror = null;
  video.removeAttribute("src");
  video.load(); // drops its connection, of which a browser allows only a few
  video.remove();
}

function drawControls() {
  const [playhead, video] = [getPlayhead(), player.video];
  getElement("play").textContent = player.isPaused ? "Play" : "Pause";
  getElement("speed").textContent = `${player.speed}×`;
  getElement("source").textContent = [playhead?.camera, playhead?.day === NO_DAY && playhead.file]
    .filter(Boolean)
    .join(" · ");
  getElement("clock").textContent = playhead?.time ?? "";
  getElement("seek").style.visibility = player.playback?.is_clip ? "visible" : "hidden";
  getElement("seek").value = video ? video.currentTime / video.duration : 0;
  for (const id of ["play", "back", "forward"]) setEnabled(id, playhead);
  const unread = playhead?.unread.find(
    ([start, stop]) => start <= playhead.seconds && playhead.seconds < stop,
  );
  setText("unread", unread ? `Not judged: ${unread[2]}` : "");
}

// `region` is left, top, right and bottom as fractions, or empty.
export function showRegion(region) {
  const { videoWidth: width = 1, videoHeight: height = 1 } = player.video ?? {};
  const [left = 0, top = 0, right = 0, bottom = 0] = player.video ? region : [];
  getElement("region").setAttribute("viewBox", `0 0 ${width} ${height}`);
  const box = {
    x: left * width,
    y: top * height,
    width: (right - left) * width,
    height: (bottom - top) * height,
  };
  for (const [name, value] of Object.entries(box))
    getElement("region").firstChild.setAttribute(name, value);
}

export function toggleFullScreen() {
  if (document.fullscreenElement) document.exitFullscreen();
  else if (document.fullscreenEnabled) getElement("viewer").requestFullscreen();
  else player.video?.webkitEnterFullscreen(); // an iPhone
}

player.addEventListener("tick", drawControls);
getElement("seek").oninput = ({ target }) => {
  if (player.video) player.video.currentTime = target.value * player.video.duration;
};
