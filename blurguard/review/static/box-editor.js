// Drawing, moving and resizing boxes. A box is [x1, y1, x2, y2] in source pixels.
import { selectCard } from "./actions.js";
import { enqueuePost } from "./api.js";
import { getPersonKey, getSelectedCard, toPersonReference } from "./cards.js";
import { getDisplayedTime, listFrameBoxes, pause } from "./player.js";
import { state, updateState } from "./state.js";

const MIN_DRAG_SCREEN_PX = 6;
const ARROW_KEY_STEP_FRACTION = 0.01; // of the frame's longer side
const DEFAULT_BOX_FRACTIONS = [0.45, 0.4, 0.55, 0.6]; // of the frame size, for a box created from the keyboard
// For each resize handle, which of the edges x1, y1, x2, y2 it moves.
export const HANDLE_EDGES = { nw: [1, 1, 0, 0], ne: [0, 1, 1, 0], sw: [1, 0, 0, 1], se: [0, 0, 1, 1] };
const ALL_EDGES = [1, 1, 1, 1];

const normalizeBox = ([x1, y1, x2, y2]) => [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
const shiftEdges = (box, edgeMask, offset) => normalizeBox(box.map((edge, index) => edge + edgeMask[index] * offset[index % 2]));

/** Returns the draft, or else the selected drawn box if it is in the displayed frame. */
export function getEditableBox() {
  const selected = listFrameBoxes().find(({ person }) => person.kind !== "face" && getPersonKey(person) === state.selectedKey);
  return state.draft ?? (selected && { kind: selected.person.kind, ...selected });
}

export function toggleTool(kind) {
  pause();
  updateState({ tool: state.tool === kind ? null : kind, draft: null });
}

export function createDefaultDraft(kind) {
  pause();
  updateState({ draft: { kind, box: DEFAULT_BOX_FRACTIONS.map((fraction, index) => fraction * state.detail.size[index % 2]) } });
}

/** Moves the draft one step in `direction` ([x, y]); with `resize`, only its bottom-right corner. */
export function shiftDraft(direction, resize) {
  const stepPx = ARROW_KEY_STEP_FRACTION * Math.max(...state.detail.size);
  const box = shiftEdges(state.draft.box, resize ? HANDLE_EDGES.se : ALL_EDGES, direction.map((sign) => sign * stepPx));
  updateState({ draft: { ...state.draft, box } });
}

export const editSelectedBox = () => getEditableBox() && updateState({ draft: getEditableBox() });
export const discardDraft = () => updateState({ draft: null, tool: null });

export async function saveDraft() {
  const { fileIndex, draft } = state;
  if (draft.saving) return;
  const pendingDraft = { ...draft, saving: true };
  updateState({ draft: pendingDraft, tool: null });
  const position = { time: getDisplayedTime(), box: draft.box };
  const result = await (draft.person
    ? enqueuePost("boxes", { ...toPersonReference(draft.person), action: "move", ...position })
    : enqueuePost(`files/${fileIndex}/boxes`, { kind: draft.kind, ...position }));
  if (state.draft !== pendingDraft) return;
  updateState({ draft: null });
  if (result?.id) selectCard(getPersonKey({ file: fileIndex, id: result.id }));
}

export const applyBoxAction = (person, action) =>
  enqueuePost("boxes", { ...toPersonReference(person), action, time: getDisplayedTime() });

/** The "pin" action toggles: it unpins a box that is already pinned. */
export function applyActionToSelectedBox(action) {
  const person = getSelectedCard()?.members[0];
  if (person && person.kind !== "face") applyBoxAction(person, action === "pin" && !person.placed.length ? "unpin" : action);
}

/** Handles `pointerdown` on the viewport. Touch input draws only with an active tool, and never saves on release. */
export function startDrag(downEvent) {
  if (downEvent.button || !downEvent.isPrimary || state.draft?.saving) return;
  const bounds = downEvent.currentTarget.getBoundingClientRect();
  const [width, height] = state.detail.size;
  const toSourcePoint = (event) => [
    ((event.clientX - bounds.left) / bounds.width) * width,
    ((event.clientY - bounds.top) / bounds.height) * height,
  ];
  const [startX, startY] = toSourcePoint(downEvent);
  const { handle } = downEvent.target.dataset;
  const isMouse = downEvent.pointerType === "mouse";
  const initialDraft = (handle && getEditableBox()) || { kind: state.tool ?? "region", box: [startX, startY, startX, startY] };
  const edgeMask = handle ? (HANDLE_EDGES[handle] ?? ALL_EDGES) : HANDLE_EDGES.se;
  const previousDraft = state.draft;
  const dragController = new AbortController();
  const addDragListener = (type, listener) => addEventListener(type, listener, { signal: dragController.signal });
  let hasMoved = false;

  addDragListener("pointermove", (event) => {
    hasMoved ||= Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY) >= MIN_DRAG_SCREEN_PX;
    if (!hasMoved || event.pointerId !== downEvent.pointerId || !(isMouse || handle || state.tool)) return;
    pause();
    const [x, y] = toSourcePoint(event);
    updateState({ draft: { ...initialDraft, box: shiftEdges(initialDraft.box, edgeMask, [x - startX, y - startY]) } });
  });
  addDragListener("pointercancel", () => {
    dragController.abort();
    updateState({ draft: previousDraft });
  });
  addDragListener("keydown", (event) => event.key === "Escape" && dragController.abort());
  addDragListener("pointerup", () => {
    dragController.abort();
    if (!hasMoved) return handle || selectBoxAtPoint(startX, startY);
    // A new never-mask area can expose faces, so it needs explicit confirmation.
    const isNewClearArea = initialDraft.kind === "clear" && !initialDraft.person;
    if (isMouse && state.draft && !isNewClearArea) saveDraft();
  });
}

/** Selects the smallest face or drawn box that contains the point. */
function selectBoxAtPoint(x, y) {
  const computeArea = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);
  const hits = listFrameBoxes().filter(({ box }) => box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3]);
  const [smallest] = hits.sort((a, b) => computeArea(a) - computeArea(b));
  if (smallest) selectCard(getPersonKey(smallest.person));
}
