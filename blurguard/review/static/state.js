// The page's single state object. Views only read it; every change goes through `updateState`.
// All times are in units of the source's time base, counted from its first frame.

export const state = {
  session: null, // the latest response of GET state: every file's summary, and the undo and redo labels
  offline: false,
  message: { text: "", isError: false },
  fileIndex: null, // index of the open file; null for the overview of all files
  detail: null, // the open file's frame size, people and findings
  sections: null, // the listed cards: { visible, closeCalls, boxes, crowd }
  selectedKey: null, // key of the selected card
  crowdExpanded: false,
  cardLimits: {}, // section name -> maximum number of cards listed
  loadedThumbnails: new Set(), // URLs
  castDialog: null, // { person, name, existingName }, while the dialog is open
  time: 0,
  playing: false,
  frame: null, // the server-rendered frame: { bitmap, fileIndex, time, revision, masks }
  masks: true,
  tracks: [], // the tracks that overlap the window around `time`
  tool: null, // the kind of box that the next drag draws: "region" or "clear"
  draft: null, // an unsaved box: { kind, box, person, saving }
};

const listeners = [];

export const subscribe = (listener) => listeners.push(listener);

export function updateState(changes) {
  Object.assign(state, changes);
  for (const listener of listeners) listener();
}

export const showMessage = (text, isError = false) => updateState({ message: { text, isError } });

/** Returns the open file's summary, or undefined in the overview. */
export const getOpenFile = () => state.session?.files[state.fileIndex];
