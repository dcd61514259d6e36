// User actions on files and people, shared by the keyboard and pointer handlers.
import { enqueuePost, loadView, postImmediately } from "./api.js";
import { canKeep, getChangesToReveal, getPersonKey, getSelectedCard, listCards, toPersonReference } from "./cards.js";
import { STYLES } from "./labels.js";
import { resetPlayer, seek } from "./player.js";
import { getOpenFile, showMessage, state, updateState } from "./state.js";

/**
 * Opens the file at `fileIndex` (null for the overview), and selects `person` if given.
 * The view is stored in the URL hash, so that reloading and the Back button preserve it.
 */
export function navigateTo(fileIndex, person) {
  const hash = fileIndex === null ? "" : [fileIndex + 1, person?.id].filter(Boolean).join("/");
  if (fileIndex === null || state.session.files[fileIndex]) location.hash = hash;
}

/** Opens the view in the URL hash: "#FILE", "#FILE/PERSON_ID" or "#FILE/crowd", where FILE counts from 1. */
export async function applyLocationHash() {
  const [fileNumber, personId] = location.hash.slice(1).split("/");
  const { files } = state.session;
  const fileIndex = files.length === 1 ? 0 : files[fileNumber - 1] ? fileNumber - 1 : null;
  resetPlayer();
  const emptyView = { detail: null, sections: null, selectedKey: null, frame: null, tool: null, draft: null };
  updateState({ ...emptyView, fileIndex, time: 0, tracks: [], cardLimits: {}, crowdExpanded: personId === "crowd" });
  scrollTo(0, 0);
  await loadView(true);
  const person = state.detail?.people.get(Number(personId));
  if (person) selectCard(getPersonKey(person), { seekToPerson: true });
}

export function selectCard(key, { seekToPerson = false } = {}) {
  updateState({ selectedKey: key, draft: null, ...getChangesToReveal(key) });
  const person = getSelectedCard()?.members[0];
  if (seekToPerson && person && state.detail) seek(person.placed[0] ?? person.thumbnailTime);
}

export function moveSelection(offset) {
  const cards = listCards();
  const nextCard = cards[cards.findIndex((card) => card.key === state.selectedKey) + offset];
  if (!nextCard) return;
  selectCard(nextCard.key, { seekToPerson: true });
  requestAnimationFrame(() => document.querySelector(".card[aria-current=true]")?.focus());
}

/** `overrides` may hold a `style` or a `cover` for these members alone. */
export function setVerdict(members, verdict, overrides = {}) {
  if (verdict === "keep" && !canKeep(members)) return showMessage("Wait until every face on the card has loaded.", true);
  enqueuePost("verdicts", { people: members.map(toPersonReference), verdict, ...overrides });
}

export function cycleStyle(card) {
  const styles = ["default", ...STYLES];
  enqueuePost("verdicts", () => {
    const { members } = listCards().find(({ key }) => key === card.key) ?? card;
    const style = styles[(styles.indexOf(members[0].style ?? "default") + 1) % styles.length];
    return { people: members.map(toPersonReference), verdict: "hide", style };
  });
}

export const splitPerson = (person) => state.detail && enqueuePost("split", { ...toPersonReference(person), time: state.time });
export const openCastDialog = (person) => person.kind === "face" && updateState({ castDialog: { person, name: "" } });

export async function addToCast(name, samePerson) {
  const { person } = state.castDialog;
  updateState({ castDialog: null });
  showMessage("Learning their looks…");
  const result = await enqueuePost("cast", { ...toPersonReference(person), name, same_person: samePerson });
  if (!result?.existingName) return;
  showMessage("");
  updateState({ castDialog: { person, name, existingName: result.existingName } });
}

export const undoEdit = () => enqueuePost("undo");
export const redoEdit = () => enqueuePost("redo");
export const setRenderOptions = (options) => enqueuePost("render-options", options);
export const renderAllFiles = () => enqueuePost("render");
export const renderOpenFile = () => enqueuePost(`files/${state.fileIndex}/render`);
export const verifyOpenFile = () => enqueuePost(`files/${state.fileIndex}/verify`);
export const cancelTasks = () => postImmediately("cancel"); // must not queue behind the request that it cancels
export const hideFinding = ({ index }) =>
  enqueuePost(`files/${state.fileIndex}/findings`, { key: getOpenFile().verification.key, index });

/** Seeks to the next finding, or to the middle of the next range in which a box may have drifted. Wraps around. */
export function seekToNextProblem() {
  const unsureRanges = [...state.detail.people.values()].flatMap((person) => person.unsure);
  const ranges = [...state.detail.findings.map(({ track }) => [track[0][0], track[0][0]]), ...unsureRanges];
  const problems = ranges.map(([start, end]) => ({ start, center: (start + end) / 2 })).sort((a, b) => a.start - b.start);
  const nextProblem = problems.find(({ start }) => start > state.time) ?? problems[0];
  if (nextProblem) seek(nextProblem.center);
}
