// The frame with its outline overlays. Paused, it is the server-rendered frame; during playback,
// it is the preview video under masks that CSS approximates.
import { getEditableBox, HANDLE_EDGES, startDrag } from "../box-editor.js";
import { getPersonKey } from "../cards.js";
import { getDisplayedTime, isFrameCurrent, isVideoDisplayed, listFrameBoxes, video } from "../player.js";
import { getOpenFile, state } from "../state.js";
import { containsTime, interpolateBox } from "../tracks.js";
import { html, useLayoutEffect, useRef } from "../vendor/preact-htm.js";

const FRAME_STATE_CAPTIONS = {
  approximate: "Masks are a sketch while it plays",
  loading: "Painting…",
  rendered: "As it will be written",
};

/** Returns the CSS position of a box in source pixels, as percentages of the frame. */
function toPositionStyle([x1, y1, x2, y2]) {
  const [width, height] = state.detail.size;
  const toPercent = (length, total) => `${(100 * length) / total}%`;
  return { left: toPercent(x1, width), top: toPercent(y1, height), width: toPercent(x2 - x1, width), height: toPercent(y2 - y1, height) };
}

const Outline = ({ box, variant, label, children, ...attributes }) => html`
  <div class="outline ${variant}" style=${toPositionStyle(box)} ...${attributes}>${label && html`<span>${label}</span>`}${children}</div>`;

function renderOutline({ person, box }) {
  const mayHaveDrifted = person.unsure.some((range) => containsTime(range, getDisplayedTime()));
  const isSelected = getPersonKey(person) === state.selectedKey;
  const isConfidentlyHidden = person.kind === "face" && person.verdict === "hide" && !person.doubt;
  if (isConfidentlyHidden && state.masks && !isSelected) return null;
  const variant = mayHaveDrifted || person.doubt || person.kind === "clear" ? "needs-review" : person.verdict;
  const label = mayHaveDrifted ? "unsure" : person.kind === "clear" ? "never masked" : person.id;
  return html`<${Outline} box=${box} variant=${isSelected ? `${variant} selected` : variant} label=${label} />`;
}

function renderApproximateMask({ person, box }) {
  const style = person.style ?? getOpenFile().renderOptions?.style;
  return person.verdict === "hide" && html`<div class="approximate-mask ${person.kind} ${style}" style=${toPositionStyle(box)} />`;
}

function FrameCanvas() {
  const videoContainerRef = useRef();
  const canvasRef = useRef();
  const { frame } = state;
  useLayoutEffect(() => void videoContainerRef.current.prepend(video), []);
  useLayoutEffect(() => {
    if (!frame) return;
    Object.assign(canvasRef.current, { width: frame.bitmap.width, height: frame.bitmap.height });
    canvasRef.current.getContext("2d").drawImage(frame.bitmap, 0, 0);
  }, [frame]);
  return html`<div ref=${videoContainerRef} /><canvas id="frame" ref=${canvasRef} hidden=${isVideoDisplayed()} />`;
}

export function Viewport() {
  const { aspect, findings } = state.detail;
  const frameBoxes = listFrameBoxes();
  const editableBox = !state.playing && getEditableBox();
  const frameState = isVideoDisplayed() ? "approximate" : isFrameCurrent() ? "rendered" : "loading";
  const findingBoxes = findings.map(({ track }) => interpolateBox(track, getDisplayedTime())).filter(Boolean);
  return html`
    <div id="viewport" class=${state.tool ? "tool-active" : state.draft?.saving ? "saving" : ""} style=${{ "--aspect": String(aspect) }}
      data-frame-state=${frameState} data-time=${getDisplayedTime()} onPointerDown=${startDrag}>
      <${FrameCanvas} />
      <div>${frameState === "approximate" && state.masks && frameBoxes.map(renderApproximateMask)}</div>
      <div>${frameBoxes.map(renderOutline)}${findingBoxes.map((box) => html`<${Outline} box=${box} variant="finding" label="shows" />`)}</div>
      ${editableBox && !state.tool && html`
        <${Outline} box=${editableBox.box} variant="editable" data-handle="move">
          ${Object.keys(HANDLE_EDGES).map((handle) => html`<i class=${handle} data-handle=${handle} />`)}
        <//>`}
      ${state.draft && state.tool && html`<${Outline} box=${state.draft.box} variant="editable" />`}
    </div>
    <p id="caption" class="muted">${state.masks ? FRAME_STATE_CAPTIONS[frameState] : "Masks are off here, and only here"}</p>`;
}
