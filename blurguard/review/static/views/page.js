// The root component: the overview of all files, or one open file.
import { SHORTCUT_HELP } from "../input.js";
import { getOpenFile, state } from "../state.js";
import { html } from "../vendor/preact-htm.js";
import { CastDialog } from "./cast-dialog.js";
import { FileList, FileStatus } from "./files.js";
import { Header, StatusBar } from "./header.js";
import { Sections } from "./sections.js";
import { Viewer } from "./viewer.js";

export function Page() {
  if (state.session?.finished) return html`<${EndScreen} title="Finished">The summary is in your terminal. You can close this page.<//>`;
  if (state.offline) return html`<${EndScreen} title="BlurGuard is not running">Your changes are saved. Run <code>blurguard review</code> to go on.<//>`;
  const file = getOpenFile();
  return html`
    <${Header} />
    ${file
      ? html`<main class="file" key=${file.index}>
          <div class="column"><${FileStatus} file=${file} />${state.detail && html`<${Viewer} />`}<${ShortcutHelp} /></div>
          <${Sections} />
        </main>`
      : html`<main class="overview"><${Sections} /><div class="column"><${FileList} /><${ShortcutHelp} /></div></main>`}
    <${StatusBar} />
    ${state.castDialog && html`<${CastDialog} key=${state.castDialog.existingName} />`}`;
}

const EndScreen = ({ title, children }) => html`<main class="end-screen"><h2>${title}</h2><p>${children}</p></main>`;

const ShortcutHelp = () => html`
  <details class="shortcuts">
    <summary>Keys</summary>
    <dl>${SHORTCUT_HELP.map(([keys, description]) => html`<dt>${keys.split(" ").map((key) => html`<kbd>${key}</kbd>`)}</dt><dd>${description}</dd>`)}</dl>
  </details>`;
