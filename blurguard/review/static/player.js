// Playback, seeking and frame stepping. While paused, the server selects and renders the frame, so both are exact.
import { fetchJson, postImmediately, sendRequest } from "./api.js";
import { getOpenFile, showMessage, state, subscribe, updateState } from "./state.js";
import { interpolateBox } from "./tracks.js";

const TRACK_WINDOW_SECONDS = 10;
const TIME_TOLERANCE_SECONDS = 0.0005; // the preview's timestamps and the plan's are rounded differently

export const video = Object.assign(document.createElement("video"), { playsInline: true });
let pendingSteps = 0; // frames still to step; negative for backward
let isLoadingFrame = false;
let failedFrameKey = null;
let tracksKey = null;
let tracksPromise = null;
let previewFileIndex = null; // the file whose preview has been requested

const secondsToPts = (seconds) => Math.round(seconds / state.detail.secondsPerPts);
const getFrameKey = () => [state.fileIndex, state.time, state.masks, getOpenFile().revision].join();

/** Returns whether `state.frame` matches the open file, the time, the mask toggle and the plan's revision. */
export function isFrameCurrent() {
  const { frame } = state;
  return frame?.fileIndex === state.fileIndex && frame.time === state.time && frame.masks === state.masks && frame.revision >= getOpenFile().revision;
}

export const isStepping = () => pendingSteps !== 0 || isLoadingFrame;

/** After a pause, the video element stays displayed until the server-rendered frame arrives. */
export const isVideoDisplayed = () => state.playing || (state.frame === null && video.currentTime > 0);
export const getDisplayedTime = () => (isVideoDisplayed() ? state.time : (state.frame?.time ?? state.time));

/** Returns { person, box } for every face and drawn box in the displayed frame. */
export function listFrameBoxes() {
  const tolerance = isVideoDisplayed() ? 2 * secondsToPts(TIME_TOLERANCE_SECONDS) : 0;
  return state.tracks
    .map(({ id, track }) => ({ person: state.detail.people.get(id), box: interpolateBox(track, getDisplayedTime(), tolerance) }))
    .filter(({ person, box }) => person && box);
}

export function seek(time) {
  pendingSteps = 0;
  updateState({ time: Math.min(Math.max(Math.round(time), 0), state.detail.endTime), draft: null });
  if (state.playing) video.currentTime = state.time * state.detail.secondsPerPts;
}

export const seekBySeconds = (seconds) => seek(state.time + secondsToPts(seconds));

export function stepFrames(frameCount) {
  pause();
  pendingSteps += frameCount;
  updateState({ draft: null });
}

export function pause() {
  video.pause();
  if (state.playing) updateState({ playing: false, frame: null });
}

export function togglePlayback() {
  if (state.playing || !getOpenFile().playable) return pause();
  const time = state.time >= state.detail.endTime ? 0 : state.time;
  if (!video.src.endsWith(`/files/${state.fileIndex}/preview`)) video.src = `files/${state.fileIndex}/preview`;
  video.currentTime = time * state.detail.secondsPerPts + TIME_TOLERANCE_SECONDS;
  updateState({ playing: true, time, draft: null });
  video.play().catch((error) => {
    pause();
    if (error.name !== "AbortError") showMessage("This browser cannot play H.264. Stepping and seeking still work.", true);
  });
}

export function resetPlayer() {
  pause();
  video.removeAttribute("src");
  video.load();
  pendingSteps = 0;
  tracksKey = previewFileIndex = failedFrameKey = null;
}

function handleVideoFrame(_, { mediaTime }) {
  if (state.playing) updateState({ time: Math.min(secondsToPts(mediaTime + TIME_TOLERANCE_SECONDS), state.detail.endTime) });
  video.requestVideoFrameCallback(handleVideoFrame);
}

async function loadFrame() {
  const { fileIndex, time, masks } = state;
  const step = isFrameCurrent() ? Math.sign(pendingSteps) : 0; // a step must start from an exact frame timestamp
  const frameKey = getFrameKey();
  pendingSteps -= step;
  isLoadingFrame = true;
  let changes = {};
  try {
    const response = await sendRequest(`files/${fileIndex}/frame?time=${time}&step=${step}&masks=${masks}`);
    const [frameTime, revision] = ["X-Time", "X-Revision"].map((header) => Number(response.headers.get(header)));
    const frame = { bitmap: await createImageBitmap(await response.blob()), fileIndex, time: frameTime, revision, masks };
    await tracksPromise; // so that the outlines never lag behind the frame
    if (fileIndex === state.fileIndex) changes = { frame, time: time === state.time && !state.playing ? frameTime : state.time };
  } catch (error) {
    failedFrameKey = frameKey;
    pendingSteps = 0;
    changes = { message: { text: error.message, isError: true } };
  }
  isLoadingFrame = false;
  updateState(changes);
}

/** Fetches the tracks of the current window and of the next, so that playback never runs past them. */
function loadTracks() {
  const windowLength = Math.max(secondsToPts(TRACK_WINDOW_SECONDS), 1);
  const windowStart = Math.floor(state.time / windowLength) * windowLength;
  const key = [state.fileIndex, state.detail.revision, windowStart].join();
  if (key === tracksKey) return;
  tracksKey = key;
  tracksPromise = fetchJson(`files/${state.fileIndex}/tracks?start=${windowStart}&end=${windowStart + 2 * windowLength}`)
    .then((tracks) => key === tracksKey && updateState({ tracks }))
    .catch(() => (tracksKey = null));
}

/** Requests whichever of the tracks, the preview video and the paused frame is missing or stale. */
function syncPlayer() {
  if (!state.detail || state.offline || !getOpenFile().ready) return;
  loadTracks();
  if (previewFileIndex !== state.fileIndex && state.detail.endTime) {
    previewFileIndex = state.fileIndex;
    postImmediately(`files/${state.fileIndex}/preview`);
  }
  const canLoadFrame = !state.playing && !isLoadingFrame && state.detail.revision === getOpenFile().revision;
  if (canLoadFrame && (pendingSteps || !isFrameCurrent()) && getFrameKey() !== failedFrameKey) loadFrame();
}

video.requestVideoFrameCallback?.(handleVideoFrame);
video.addEventListener("pause", () => video.paused && pause());
subscribe(syncPlayer);
