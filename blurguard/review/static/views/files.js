// The list of all files, and the status of the open file.
import { renderOpenFile, verifyOpenFile } from "../actions.js";
import { describeVerification, formatCount, formatStatus } from "../labels.js";
import { state } from "../state.js";
import { html } from "../vendor/preact-htm.js";

function Badges({ file }) {
  const task = file.tasks.open ?? file.tasks.render;
  const statusText = task ? `${task.label} ${task.fraction ? `${Math.round(task.fraction * 100)}%` : ""}` : formatStatus(file);
  return html`
    <span class="badges">
      ${file.needsReviewCount > 0 && html`<span class="badge needs-review">Needs review</span>`}
      <span class="badge status" data-status=${task ? "busy" : file.status}>${statusText}</span>
    </span>`;
}

function formatPersonCounts({ ready, visibleCount, hiddenCount, clearAreaCount }) {
  const clearAreaText = clearAreaCount ? ` · ${formatCount(clearAreaCount, "never-mask area")}` : "";
  return ready ? `${visibleCount} visible · ${hiddenCount} hidden${clearAreaText}` : "";
}

export function FileList() {
  const { files } = state.session;
  const renderedCount = files.filter((file) => file.status === "rendered").length;
  return html`
    <section id="files">
      <h2>Files <small>${renderedCount} of ${files.length} rendered</small></h2>
      <ul>
        ${files.map((file) => html`
          <li key=${file.index}>
            <a href=${`#${file.index + 1}`}>
              <b>${file.name}</b><${Badges} file=${file} />
              <small class=${file.error ? "error" : ""}>${file.error ?? `${formatPersonCounts(file)} ${describeVerification(file)}`}</small>
            </a>
          </li>`)}
      </ul>
    </section>`;
}

export function FileStatus({ file }) {
  const isBusy = !file.ready || Boolean(file.tasks.render);
  return html`
    <section id="file">
      <div class="row">
        ${state.session.files.length > 1 && html`<a class="button" href="#">‹ All files</a>`}
        <h2>${file.name}</h2><${Badges} file=${file} />
        <span class="row end">
          <button id="verify" disabled=${isBusy} onClick=${verifyOpenFile} title="Render, then search every frame for faces that show">Check</button>
          <button id="render" disabled=${isBusy} onClick=${renderOpenFile}>Render</button>
        </span>
      </div>
      ${file.error && html`<p class="error">${file.error}</p>`}
      ${file.status === "rendered" && html`<p id="output-path" class="muted">Written to ${file.output}</p>`}
      ${file.verification && html`<p id="verification">${describeVerification(file)}</p>`}
      ${[...new Set(file.notices)].map((notice) => html`<p class="muted">Note: ${notice}</p>`)}
    </section>`;
}
