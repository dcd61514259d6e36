// Global input handling: keyboard shortcuts, and suppression of double clicks.
import * as actions from "./actions.js";
import * as boxEditor from "./box-editor.js";
import { getSelectedCard } from "./cards.js";
import { isStepping, seekBySeconds, stepFrames, togglePlayback } from "./player.js";
import { state, updateState } from "./state.js";

const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const requireSelectedCard = (handler) => () => getSelectedCard() && handler(getSelectedCard());
const requireOpenFile = (handler) => () => state.detail && handler();

const SHORTCUTS = {
  k: requireSelectedCard((card) => actions.setVerdict(card.members, "keep")),
  h: requireSelectedCard((card) => actions.setVerdict(card.members, "hide")),
  s: requireSelectedCard(actions.cycleStyle),
  c: requireSelectedCard((card) => actions.openCastDialog(card.members[0])),
  x: requireSelectedCard((card) => actions.splitPerson(card.members[0])),
  u: actions.undoEdit,
  y: actions.redoEdit,
  r: () => (state.detail ? actions.renderOpenFile() : actions.renderAllFiles()),
  v: requireOpenFile(actions.verifyOpenFile),
  n: requireOpenFile(actions.seekToNextProblem),
  b: requireOpenFile(() => boxEditor.createDefaultDraft("region")),
  a: requireOpenFile(() => boxEditor.createDefaultDraft("clear")),
  e: requireOpenFile(boxEditor.editSelectedBox),
  p: requireOpenFile(() => boxEditor.applyActionToSelectedBox("pin")),
  i: requireOpenFile(() => boxEditor.applyActionToSelectedBox("start")),
  o: requireOpenFile(() => boxEditor.applyActionToSelectedBox("end")),
  delete: requireOpenFile(() => boxEditor.applyActionToSelectedBox("delete")),
  backspace: requireOpenFile(() => boxEditor.applyActionToSelectedBox("delete")),
  m: () => updateState({ masks: !state.masks }),
  " ": requireOpenFile(togglePlayback),
  "[": () => actions.navigateTo(state.fileIndex ? state.fileIndex - 1 : null),
  "]": () => actions.navigateTo((state.fileIndex ?? -1) + 1),
  escape: () => (state.tool ? boxEditor.discardDraft() : actions.navigateTo(null)),
};

export const SHORTCUT_HELP = [
  ["↓ ↑", "next, previous card"],
  ["K H", "keep, hide"],
  ["S", "their next style"],
  ["C", "add to the cast"],
  ["X", "split at this frame"],
  ["U Y", "undo, redo"],
  ["Space", "play, pause"],
  ["← →", "a frame; with Shift, a second"],
  ["B A", "new box, new never-mask area"],
  ["E", "edit the box: arrows move, Shift resizes, Enter saves"],
  ["P", "pin, unpin the box"],
  ["I O", "start, end the box here"],
  ["Delete", "delete the box"],
  ["N", "next finding or unsure stretch"],
  ["M", "masks on, off"],
  ["R V", "render, check"],
  ["[ ]", "previous, next file"],
  ["Esc", "all files"],
];

let tabFocusedElement = null; // only a control that was focused with Tab keeps its native key handling

/** Returns the handler for a `keydown` event, or a falsy value to leave the event to the browser. */
function findKeyHandler({ key, shiftKey, ctrlKey, metaKey, altKey, target, repeat }) {
  if (state.castDialog || altKey) return null;
  if (ctrlKey || metaKey) return { z: shiftKey ? actions.redoEdit : actions.undoEdit, y: actions.redoEdit }[key.toLowerCase()];
  const direction = ARROW_DIRECTIONS[key];
  const isNativeKey = key === " " || key === "Enter" || (direction && target.matches("select"));
  if (target === tabFocusedElement && isNativeKey && target.matches("a, button, select, summary, input:not([type=range])")) return null;
  if (state.draft && !state.draft.saving) {
    return direction ? () => boxEditor.shiftDraft(direction, shiftKey) : { Enter: boxEditor.saveDraft, Escape: boxEditor.discardDraft }[key];
  }
  if (direction?.[1]) return () => actions.moveSelection(direction[1]);
  if (direction) return requireOpenFile(() => (shiftKey ? seekBySeconds(direction[0]) : (repeat && isStepping()) || stepFrames(direction[0])));
  const handler = SHORTCUTS[key.toLowerCase()];
  return handler && repeat ? () => {} : handler;
}

function handleKeyDown(event) {
  const handler = findKeyHandler(event);
  if (!handler) return;
  event.preventDefault();
  if (event.target.matches("select") || event.key === " ") event.target.blur();
  handler();
}

/** A second click would repeat the action, or hit whatever has moved under the pointer since the first. */
function suppressDoubleClick(event) {
  if (event.detail < 2 || event.target.closest("[data-repeatable], input, select")) return;
  event.preventDefault();
  event.stopPropagation();
}

export function addInputListeners() {
  let wasTabPressed = false;
  addEventListener("keydown", handleKeyDown);
  addEventListener("keydown", (event) => (wasTabPressed = event.key === "Tab"), true);
  addEventListener("pointerdown", () => (wasTabPressed = tabFocusedElement = false), true);
  addEventListener("focusin", (event) => (tabFocusedElement = wasTabPressed && event.target));
  addEventListener("click", suppressDoubleClick, true);
}
