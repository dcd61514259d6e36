// The header, with the controls that apply to every file, and the status bar.
import { cancelTasks, redoEdit, renderAllFiles, setRenderOptions, undoEdit } from "../actions.js";
import { COVERS, formatCount, STYLES } from "../labels.js";
import { getOpenFile, state } from "../state.js";
import { html } from "../vendor/preact-htm.js";
import { Dropdown, getCommonValue } from "./dropdown.js";

export function Header() {
  const { files, batch, finishesRun, undoLabel, redoLabel } = state.session;
  const optionsPerFile = files.map((file) => file.renderOptions).filter(Boolean);
  const getOption = (name) => getCommonValue(optionsPerFile.map((options) => options[name]));
  const disabled = !optionsPerFile.length || files.some((file) => file.tasks.open);
  const onlySubjects = getOption("only_subjects");
  return html`
    <header>
      <h1><img src="icon.svg" alt="" width="22" height="22" />BlurGuard</h1>
      <div class="row" id="render-options">
        <${Dropdown} label="Style" value=${getOption("style")} options=${STYLES} disabled=${disabled} onSelect=${(style) => setRenderOptions({ style })} />
        <${Dropdown} label="Cover" value=${getOption("cover")} options=${COVERS} disabled=${disabled} onSelect=${(cover) => setRenderOptions({ cover })} />
        <label title="Show only the kept people, over the empty background">
          <input type="checkbox" checked=${onlySubjects === true} indeterminate=${onlySubjects === "mixed"} disabled=${disabled}
            onChange=${(event) => setRenderOptions({ only_subjects: event.target.checked })} /> Only subjects
        </label>
      </div>
      <div class="row">
        <button id="undo" disabled=${!undoLabel} title=${undoLabel ?? ""} onClick=${undoEdit}>Undo</button>
        <button id="redo" disabled=${!redoLabel} title=${redoLabel ?? ""} onClick=${redoEdit}>Redo</button>
        <button id="render-all" class="primary" disabled=${Boolean(batch)} onClick=${renderAllFiles}>${finishesRun ? "Render all and finish" : "Render all"}</button>
      </div>
    </header>`;
}

/** Returns { label, fraction } of the open file's interactive task, or else of the render batch, if either is running. */
function getProgress() {
  const { files, batch } = state.session;
  const openFileTasks = getOpenFile()?.tasks;
  const interactiveTask = openFileTasks?.track ?? openFileTasks?.frame;
  if (interactiveTask || !batch) return interactiveTask;
  const renderingFile = files.find((file) => file.tasks.render);
  const { label, fraction } = renderingFile?.tasks.render ?? { label: "Writing", fraction: 0 };
  return {
    label: `${label} ${renderingFile?.name ?? ""} (${batch.finishedCount + 1} of ${batch.totalCount})`,
    fraction: (batch.finishedCount + fraction) / batch.totalCount,
  };
}

export function StatusBar() {
  const progress = getProgress();
  const failedFiles = state.session.files.filter((file) => file.status === "failed");
  return html`
    <footer>
      <p id="message" role="status" class=${state.message.isError ? "error" : ""}>${state.message.text || "Every change is saved at once."}</p>
      ${failedFiles.length > 0 && html`
        <a id="failures" class="error" href=${`#${failedFiles[0].index + 1}`}>${formatCount(failedFiles.length, "file")} failed: ${failedFiles[0].name}${failedFiles[1] && ", …"}</a>`}
      ${progress && html`
        <div id="progress" class="row"><span>${progress.label}</span><progress value=${progress.fraction} /><button onClick=${cancelTasks}>Cancel</button></div>`}
    </footer>`;
}
