// Entry point: polls the server, and re-renders the page after each state change.
import { applyLocationHash } from "./actions.js";
import { pollSession } from "./api.js";
import { addInputListeners } from "./input.js";
import { state, subscribe } from "./state.js";
import { html, render } from "./vendor/preact-htm.js";
import { Page } from "./views/page.js";

let isRenderScheduled = false;
let isInitialized = false;

subscribe(() => {
  if (state.session && !isInitialized) {
    isInitialized = true;
    addInputListeners();
    addEventListener("hashchange", applyLocationHash);
    applyLocationHash();
  }
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  queueMicrotask(() => {
    isRenderScheduled = false;
    render(html`<${Page} />`, document.body);
  });
});
pollSession();
