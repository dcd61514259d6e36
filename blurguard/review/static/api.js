// HTTP requests, and synchronization of the page's state with the server's.
import { buildSections } from "./cards.js";
import { getOpenFile, showMessage, state, updateState } from "./state.js";

const POLL_INTERVAL_MS = 400;
let postQueue = Promise.resolve();
let postResponseCount = 0;
let lastSessionJson = "";
let viewRequest = { key: null, promise: null };

/** Sends a GET, or a POST if `body` is given. Resolves to the response; rejects with a message for the user. */
export async function sendRequest(path, body) {
  const postOptions = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body ? postOptions : {}).catch(() => {
    throw new Error("BlurGuard is not running, so nothing more can be saved.");
  });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => ({}));
  throw new Error(errorBody.detail ?? "BlurGuard could not do that.");
}

export const fetchJson = async (path) => (await sendRequest(path)).json();

/** Resolves to the response body, or to null after showing the error. */
export async function postImmediately(path, body = {}) {
  try {
    const result = await (await sendRequest(path, typeof body === "function" ? body() : body)).json();
    postResponseCount++;
    await applySession(result.state);
    if (result.message) showMessage(result.message);
    return result;
  } catch (error) {
    showMessage(error.message, true);
    return null;
  }
}

/**
 * Serializes POSTs, so that rapid key presses apply in order.
 * If `body` is a function, it is called after all earlier POSTs have updated the state.
 */
export function enqueuePost(path, body) {
  postQueue = postQueue.then(() => postImmediately(path, body));
  return postQueue;
}

async function applySession(session) {
  const sessionJson = JSON.stringify(session);
  if (sessionJson !== lastSessionJson || state.offline) updateState({ session, offline: false });
  lastSessionJson = sessionJson;
  await loadView();
}

/** Returns a cache key that changes whenever the open file's detail, or the gallery, does. */
function getViewKey() {
  const file = getOpenFile();
  if (!file) return state.session.galleryVersion;
  return [file.index, file.ready, file.revision, file.verification?.key, file.verification?.remainingCount].join();
}

/** Fetches the listed people if the view key has changed, or if `force` is set. */
export function loadView(force = false) {
  const key = getViewKey();
  if (force || key !== viewRequest.key) viewRequest = { key, promise: fetchView(key).catch(() => (viewRequest.key = null)) };
  return viewRequest.promise;
}

async function fetchView(key) {
  const file = getOpenFile();
  if (file && !file.ready) return updateState({ detail: null, sections: null });
  const view = await fetchJson(file ? `files/${file.index}` : "gallery");
  if (key !== getViewKey()) return;
  if (!file) return updateState({ sections: buildSections(view, state.sections) });
  const people = view.people.map((person) => ({ ...person, file: file.index }));
  const detail = { ...view, revision: file.revision, people: new Map(people.map((person) => [person.id, person])) };
  updateState({ detail, sections: buildSections(people.map((person) => [person]), state.sections) });
}

export async function pollSession() {
  const countBeforePoll = postResponseCount;
  try {
    const session = await fetchJson("state");
    // A POST response that arrived meanwhile may hold a newer state than this one.
    if (countBeforePoll === postResponseCount) await applySession(session);
  } catch {
    updateState({ offline: true });
  }
  if (!state.session?.finished) setTimeout(pollSession, POLL_INTERVAL_MS);
}
