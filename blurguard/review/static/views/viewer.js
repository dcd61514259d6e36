// The open file's viewport, with its playback controls, drawing tools and findings.
import { hideFinding } from "../actions.js";
import { discardDraft, saveDraft, toggleTool } from "../box-editor.js";
import { formatTime } from "../labels.js";
import { getDisplayedTime, seek, stepFrames, togglePlayback } from "../player.js";
import { getOpenFile, state, updateState } from "../state.js";
import { html } from "../vendor/preact-htm.js";
import { Timeline } from "./timeline.js";
import { Viewport } from "./viewport.js";

const CLEAR_AREA_WARNING = "Nothing inside is ever masked: any face that enters this area will show.";

function PlaybackControls() {
  const { secondsPerPts, endTime } = state.detail;
  const { playable, previewError, tasks } = getOpenFile();
  const unplayableLabel = previewError ? "Cannot play" : `Play (${Math.round(100 * (tasks.preview?.fraction ?? 0))}%)`;
  return html`
    <${Timeline} />
    <div class="row" id="playback-controls">
      <button id="play" data-repeatable disabled=${!playable} title=${previewError ?? ""} onClick=${togglePlayback}>${state.playing ? "Pause" : playable ? "Play" : unplayableLabel}</button>
      <button data-repeatable aria-label="Previous frame" onClick=${() => stepFrames(-1)}>‹</button>
      <button data-repeatable aria-label="Next frame" onClick=${() => stepFrames(1)}>›</button>
      <span id="timecode">${formatTime(getDisplayedTime(), secondsPerPts)} / ${formatTime(endTime, secondsPerPts)}</span>
    </div>`;
}

function DrawingTools() {
  const { tool, draft } = state;
  const renderButton = (kind, label) => html`<button aria-pressed=${String(tool === kind)} onClick=${() => toggleTool(kind)}>${label}</button>`;
  const isClearArea = (draft?.kind ?? tool) === "clear";
  return html`
    <div class="row">
      ${renderButton("region", "Hide something")}${renderButton("clear", "Never mask an area")}
      <label><input id="masks" type="checkbox" checked=${state.masks} onChange=${() => updateState({ masks: !state.masks })} /> Masks</label>
    </div>
    ${(tool || draft) && !draft?.saving && html`
      <div id="drawing" class=${isClearArea ? "row warning" : "row"}>
        <span>${!draft && "Drag on the picture. "}${isClearArea && CLEAR_AREA_WARNING}</span>
        ${draft && html`<button class="primary" onClick=${saveDraft}>${isClearArea ? "Let faces here show" : "Save the box"}</button>`}
        <button onClick=${discardDraft}>Cancel</button>
      </div>`}`;
}

function Finding({ finding }) {
  const [[startTime]] = finding.track;
  const description = finding.person ? `Person ${finding.person} is kept in doubt` : "A face shows";
  return html`
    <li class="row">
      <button onClick=${() => seek(startTime)}>${description} at ${formatTime(startTime, state.detail.secondsPerPts)}</button>
      <button data-action="hide" onClick=${() => hideFinding(finding)}>Hide</button>
      ${finding.inClearArea && html`<span class="muted">It will still show inside the never-mask area.</span>`}
    </li>`;
}

export const Viewer = () => html`
  <section id="viewer" aria-label="Player">
    <${Viewport} />
    ${state.detail.endTime > 0 && html`<${PlaybackControls} />`}
    <${DrawingTools} />
    <ul id="findings">${state.detail.findings.map((finding) => html`<${Finding} key=${finding.index} finding=${finding} />`)}</ul>
  </section>`;
